"""From all that a shepherd has seen to the state, status and reason of its member."""

from .system import KILLED, SIGNALLED, signal

Verdict = tuple[str, int | None, str, int]  # state, exit (None: the program's), reason, errno

INTERRUPTED = "what it left running was interrupted"


def status_of(code: int) -> int:
    """As a shell gives it, for a code that is below zero after a signal."""
    return code if code >= 0 else SIGNALLED - code


def conclude(
    code: int, verdict: Verdict | None, out_of_memory: str, fault: str, leftovers: str
) -> tuple[str, int, str, int]:
    """`verdict` is why it ended, if not by itself. The last three are reasons, or empty."""
    status = status_of(code)
    state, given, reason, number = verdict or ("failed" if code else "done", None, "", 0)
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
    return state, status if given is None else given, reason or leftovers, number
