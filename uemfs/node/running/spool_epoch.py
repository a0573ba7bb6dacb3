"""A directory's epoch: as long as it is the same, no file there can have vanished unnoticed."""

import secrets
from contextlib import suppress
from pathlib import Path

from uemfs.store.boot import boot_id


def epoch_of(directory: str) -> str:
    """A name that changes when the machine restarts, or the directory is emptied."""
    path, new = Path(directory, "era"), secrets.token_hex(4)  # the stored name
    with suppress(OSError, ValueError):
        boot = boot_id()
        earlier_boot, _, epoch = path.read_text().partition(" ") if path.exists() else ("", "", "")
        if earlier_boot == boot and epoch:
            return epoch
        path.write_text(f"{boot} {new}")
    return new
