"""The time within which nothing that was written to a directory can have vanished unnoticed."""

import secrets
from contextlib import suppress
from pathlib import Path

from uemfs.store.boot import boot_id


def era_of(directory: str) -> str:
    """A name that changes when the machine restarts, or the directory is emptied."""
    path, new = Path(directory, "era"), secrets.token_hex(4)
    with suppress(OSError, ValueError):
        boot = boot_id()
        earlier_boot, _, era = path.read_text().partition(" ") if path.exists() else ("", "", "")
        if earlier_boot == boot and era:
            return era
        path.write_text(f"{boot} {new}")
    return new
