"""What a task worker reports to the home. The worker itself is part of the shepherd."""

import msgspec

from uemfs.jobs.tasks.state import ListDamaged


class _WorkerReport(msgspec.Struct, array_like=True, tag=str.lower):
    pass


class Ready(_WorkerReport):
    slots: int


class Ran(_WorkerReport):
    task: int
    status: int
    started: float
    seconds: float
    stdout_size: int
    stderr_size: int
    interrupted: bool  # the worker had been told to end
    reason: str = ""  # what its status does not say
    cpu_seconds: float = 0.0
    mem_peak: int = 0  # 0: an earlier release has measured neither


class Returned(_WorkerReport):
    task: int


class Recalled(_WorkerReport):
    pass


Report = Ready | Ran | Returned | Recalled

_DECODER: msgspec.json.Decoder[Report] = msgspec.json.Decoder(Report)


def whole_reports(data: bytes) -> tuple[list[Report], int]:
    """The reports on the whole lines of `data`, and how many bytes those take."""
    size = data.rfind(b"\n") + 1
    try:
        return _DECODER.decode_lines(data[:size]), size
    except msgspec.DecodeError as error:
        raise ListDamaged(f"a node's report of its tasks is damaged: {error}") from None
