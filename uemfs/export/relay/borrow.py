"""The verb `borrow`, which a client sends in place of `export` or `stage` once its server is up."""

import errno

import msgspec

from uemfs.export import wire
from uemfs.export.messages import AskExportServer
from uemfs.jobs.job import HomeJob
from uemfs.model import events
from uemfs.model.commands import MAX_PATH_BYTES, Command
from uemfs.model.export import MAX_EXPORTS, MAX_PATHS, Export, is_plain
from uemfs.peer.concurrency import patiently


async def borrow(job: HomeJob, command: Command) -> None:
    if command.verb != "borrow":
        raise OSError(
            errno.EOPNOTSUPP,
            f"`{command.verb}` needs a client that serves the files: `uem mount`, `uem run`,"
            " `uem write` or the Python API",
        )
    job.require_edit_left()
    job.require_no_command("export` or `stage")
    (name,) = command.words
    token, _, server = name.partition("@")
    claim = AskExportServer(token, wire.CLAIM + job.id.encode())
    answer = await patiently(lambda: job.context.mesh.call(server, claim, job.owner))
    verb, *paths = answer.split(b"\0")
    are_paths = all(is_plain(it) and len(it) < MAX_PATH_BYTES for it in paths)
    if verb not in (b"export", b"stage") or not (are_paths and 0 < len(paths) <= MAX_PATHS):
        raise OSError(errno.EINVAL, f"an export has from 1 to {MAX_PATHS} plain, absolute paths")
    job.require_no_command(verb.decode())  # one may have come meanwhile
    new = Export("export" if verb == b"export" else "stage", name, tuple(paths))
    settings = job.state.settings
    kept = [it for it in settings.loans if (it.verb, it.paths) != (new.verb, new.paths)]
    if len(kept) >= MAX_EXPORTS:
        raise OSError(
            errno.E2BIG,
            f"a job takes {MAX_EXPORTS} `export` and `stage` lines; one `stage` takes many paths",
        )
    job.record(events.Configured(msgspec.structs.replace(settings, loans=(*kept, new))))
