"""A batch job at its home: keeping the script, and checking it for the verb `batch`."""

import errno

from uemfs.batch.messages import ReadScript, WriteScript
from uemfs.jobs.home import Home
from uemfs.model import events, script
from uemfs.model.job import JobState
from uemfs.peer.mesh import Handlers, Origin

_FOR_MEMBERS = ("procs", "mpi", "label", "pty")  # settings that a script alone has no use for


class StoredScripts:
    def __init__(self, home: Home) -> None:
        self._home = home

    def handlers(self) -> Handlers:
        return {ReadScript: self._read, WriteScript: self._write}

    async def _read(self, request: ReadScript, origin: Origin) -> bytes:
        state = self._home.find(request.job).state
        origin.caller.require_owner(state.id, state.user)
        return state.script

    async def _write(self, request: WriteScript, origin: Origin) -> None:
        job = self._home.find(request.job)
        origin.caller.require_owner(job.id, job.state.user, or_admin=False)
        job.require_no_command("script")
        job.require_edit_left()
        if not 0 <= request.offset <= len(job.state.script):
            raise OSError(errno.EINVAL, "another writer has replaced the script")
        if request.offset + len(request.data) > script.MAX_SCRIPT_BYTES:
            job.record(events.ScriptWritten(0, b""))  # its beginning must not run
            limit = f"a script may have {script.MAX_SCRIPT_BYTES >> 20} MiB"
            raise OSError(errno.EFBIG, f"{limit}; keep data in a file")
        if request.data or request.offset < len(job.state.script):
            job.record(events.ScriptWritten(request.offset, request.data))


def check_batch(state: JobState) -> None:
    """Raises ValueError unless the job's script can be run."""
    if not state.script:
        raise ValueError(f"first write the script to proc/{state.id}/script")
    script.check(state.script)
    if state.members:
        raise ValueError("a script runs once, so its members have no settings of their own")
    unfit = [name for name in _FOR_MEMBERS if getattr(state.settings, name)]
    if unfit := unfit + ["splice"] * bool(state.splices):
        raise ValueError(f"a script runs once; `{unfit[0]}` is for the jobs that it starts")
