"""`proc/ID/`, and the directories of its members."""

from collections.abc import Iterable
from functools import partial

from uemfs.model import describe, tags
from uemfs.ninep.codec import MAX_IO_BYTES
from uemfs.ninep.files import Access, Entry, File, Handle
from uemfs.peer.messages.home import GetEvents, JobBrief, JobPart
from uemfs.tree.base import Directory, Files, FixedDirectory, Reader, Text, directories, is_number
from uemfs.tree.clone import JobCtl
from uemfs.tree.cwd import working_directory
from uemfs.tree.input import StdinFile
from uemfs.tree.job_ref import JobFile, JobRef
from uemfs.tree.output import output_files
from uemfs.tree.script import ScriptFile
from uemfs.tree.tasks import task_files, task_logs
from uemfs.tree.user_session import UserSession


async def job_directory(session: UserSession, job_id: str, node: str = "") -> "JobDirectory":
    return await _directory(JobRef(session, JobPart(job_id.lower()), node))


async def task_directory(session: UserSession, job_id: str, index: int) -> "JobDirectory":
    return await _directory(JobRef(session, JobPart(job_id.lower(), task=index)))


async def _directory(ref: JobRef) -> "JobDirectory":
    return JobDirectory(ref, await ref.describe())


class JobDirectory(Directory):
    hidden = frozenset({"..."})

    def __init__(self, ref: JobRef, brief: JobBrief) -> None:
        self.ref = JobRef(ref.session, ref.part, ref.node, brief.user, brief.outcome is not None)
        self._source = brief.source
        self._is_in_list = ref.part.task is not None and not brief.is_element

    async def walk(self, name: str) -> File:
        # Every job is waited for, and making all of `files` takes longer than the rest of that.
        is_wait = name == "wait" and not self._is_in_list
        return _WaitFile(self.ref) if is_wait else await super().walk(name)

    def files(self) -> Files:
        ref = self.ref
        files: Files = {
            "ctl": partial(JobCtl, ref),
            "info": partial(Text, self._info),
            "status": partial(Text, self._status),
            **output_files(ref, follow=True),
            "log": partial(FixedDirectory, output_files(ref, follow=False)),
            "wait": partial(_WaitFile, ref),
        }
        if self._is_in_list:
            return {name: it for name, it in files.items() if name not in ("ctl", "status", "wait")}
        if ref.part.task is not None:
            return files
        if not ref.node:
            files["stdin"] = partial(StdinFile, ref)
        if not ref.node and ref.part.rank is None:
            files["events"] = partial(_JobEventsFile, ref)
            files["script"] = partial(ScriptFile, ref)
            files |= task_files(ref, partial(task_directory, ref.session, ref.part.job))
            logs = output_files(ref, follow=False) | task_logs(ref)
            files["log"] = partial(FixedDirectory, logs)
            files["..."] = partial(ref.session.host.other_views, self)
        return files

    async def find(self, name: str) -> File:
        if name == "cwd" and self.ref.part.rank is not None:  # unlisted, so no walk descends
            return await working_directory(self.ref, self._source)
        if not is_number(name) or not self._has_members:
            return await super().find(name)
        return await _directory(self.ref.member(int(name)))

    async def others(self) -> Iterable[Entry]:
        if not self._has_members:
            return ()
        return directories(map(str, range(*(await self.ref.describe()).ranks)))

    @property
    def _has_members(self) -> bool:
        return self.ref.part.rank is None and self.ref.part.task is None

    async def _info(self) -> str:
        return tags.render(await self.ref.info())

    async def _status(self) -> str:
        return describe.job_status(await self.ref.info())


class _WaitFile(JobFile):
    waits_for = "the job to end"

    async def measure(self) -> int | None:
        outcome = (await self._ref.describe()).outcome
        return len(b"%d\n" % outcome.exit) if outcome else None

    async def open(self, access: Access) -> Handle:
        text = b""

        async def read(offset: int, count: int) -> bytes:
            nonlocal text
            if not text:
                outcome = (await self._ref.describe("ended")).outcome
                # With no outcome it was erased while it waited for nodes; asking again says so.
                outcome = outcome or (await self._ref.describe("ended")).outcome
                text = b"%d\n" % outcome.exit if outcome else b""
            return text[offset : offset + count]

        return Reader(read)


class _JobEventsFile(JobFile):
    waits_for = "the next event"

    async def measure(self) -> int | None:
        if not await self._ref.is_over():
            return None
        reader, size = await self.open(Access(read=True)), 0
        while data := await reader.read(size, MAX_IO_BYTES):
            size += len(data)
        return size

    async def open(self, access: Access) -> Handle:
        ref, text, known = self._ref, bytearray(), 0

        async def read(offset: int, count: int) -> bytes:
            nonlocal known
            while len(text) <= offset:
                first = known
                lines = await ref.ask_home(GetEvents(ref.part.job, first))
                if not lines:
                    break
                text.extend(b"".join(lines[known - first :]))  # another read may have overtaken
                known = max(known, first + len(lines))
            return bytes(text[offset : offset + count])

        return Reader(read)
