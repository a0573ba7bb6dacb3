"""Working out a member's state, exit status and reason from all that its shepherd has seen."""

from .record import ExitRecord
from .system import KILLED, SIGNALLED, signal

OWN_STATUS = -1  # in a cause of ending: the member gets its program's exit status
INTERRUPTED = "what it left running was interrupted"


def status_of(code: int) -> int:
    """As a shell gives it, for a code that is below zero after a signal."""
    return code if code >= 0 else SIGNALLED - code


def conclude(
    code: int, cause: ExitRecord | None, out_of_memory: str, fault: str, leftovers: str
) -> ExitRecord:
    """`cause` is why it ended, if not by itself. The last three are reasons, or empty."""
    cause = cause or ExitRecord("failed" if code else "done", OWN_STATUS)
    state, status, reason = cause.state, status_of(code), cause.reason
    if out_of_memory and state in ("done", "failed"):
        state, status, reason = "failed", status or KILLED, out_of_memory
    elif out_of_memory:
        reason = f"{reason}; {out_of_memory}"
    elif code < 0 and not reason:
        reason = f"ended by signal {-code} ({signal.strsignal(-code)})"
    elif state == "done" and fault:
        state, reason = "failed", fault
    if state == "failed" and not status:
        status = 1  # its input or output was cut short
    if leftovers and status:
        reason = f"{reason or f'exited with status {status}'}; {leftovers}"
    status = status if cause.status == OWN_STATUS else cause.status
    return ExitRecord(state, status, reason or leftovers, cause.errno)
