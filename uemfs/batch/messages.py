"""To a job's home, for the file `script`."""

from uemfs.peer.requests import Request


class ReadScript(Request[bytes]):
    tag = "ReadScript"
    job: str


class WriteScript(Request[None]):
    """It replaces all from `offset` on, and so is safe to repeat."""

    tag = "WriteScript"
    job: str
    offset: int
    data: bytes
