"""`proc/ID/`, and the directories of its members."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from uemfs.model import describe, tags
from uemfs.ninep.codec import MAX_IO_BYTES
from uemfs.ninep.files import Access, Entry, File, Handle
from uemfs.peer.messages.home import GetEvents, JobBrief, JobPart
from uemfs.tree.clone import JobCtl
from uemfs.tree.input import StdinFile
from uemfs.tree.job_ref import JobRef
from uemfs.tree.kinds import Directory, Folder, Makers, Reader, Text, directories, is_number
from uemfs.tree.output import OutputFile
from uemfs.tree.tasks import task_files, task_logs
from uemfs.tree.user_session import UserSession


async def job_directory(session: UserSession, job_id: str, node: str = "") -> "JobDirectory":
    subject = JobRef(session, JobPart(job_id.lower()), node)
    return JobDirectory(subject, await subject.describe())


class JobDirectory(Directory):
    hidden = frozenset({"..."})

    def __init__(self, subject: JobRef, brief: JobBrief) -> None:
        self.subject = replace(subject, has_ended=brief.outcome is not None)
        self._owner = brief.user

    def files(self) -> Makers:
        subject = self.subject
        files: Makers = {
            "ctl": partial(JobCtl, subject, self._owner),
            "info": partial(Text, self._info),
            "status": partial(Text, self._status),
            **self._outputs(follow=True),
            "log": partial(Folder, self._outputs(follow=False)),
            "wait": partial(_WaitFile, subject),
        }
        if not subject.node:
            files["stdin"] = partial(StdinFile, subject)
        if not subject.node and subject.part.rank is None:
            files["events"] = partial(_JobEventsFile, subject)
            files |= task_files(subject, self._owner)
            logs = self._outputs(follow=False) | task_logs(subject, self._owner)
            files["log"] = partial(Folder, logs)
            files["..."] = partial(subject.session.host.elsewhere, self)
        return files

    async def find(self, name: str) -> File:
        if not is_number(name) or self.subject.part.rank is not None:
            return await super().find(name)
        member = self.subject.member(int(name))
        return JobDirectory(member, await member.describe())

    async def others(self) -> Iterable[Entry]:
        if self.subject.part.rank is not None:
            return ()
        return directories(map(str, range(*(await self.subject.describe()).ranks)))

    def _outputs(self, follow: bool) -> Makers:
        output = partial(OutputFile, self.subject, self._owner, follow=follow)
        return {"stdout": partial(output, "stdout"), "stderr": partial(output, "stderr")}

    async def _info(self) -> str:
        return tags.render(await self.subject.info())

    async def _status(self) -> str:
        return describe.job_status(await self.subject.info())


class _WaitFile(File):
    waits_for = "the job to end"

    def __init__(self, subject: JobRef) -> None:
        self._subject = subject

    async def measure(self) -> int | None:
        outcome = (await self._subject.describe()).outcome
        return len(b"%d\n" % outcome.exit) if outcome else None

    async def open(self, access: Access) -> Handle:
        text = b""

        async def read(offset: int, count: int) -> bytes:
            nonlocal text
            if not text:
                outcome = (await self._subject.describe("ended")).outcome
                # With no outcome it was erased while it waited for nodes; asking again says so.
                outcome = outcome or (await self._subject.describe("ended")).outcome
                text = b"%d\n" % outcome.exit if outcome else b""
            return text[offset : offset + count]

        return Reader(read)


class _JobEventsFile(File):
    waits_for = "the next event"

    def __init__(self, subject: JobRef) -> None:
        self._subject = subject

    async def measure(self) -> int | None:
        if not await self._subject.is_over():
            return None
        reader, size = await self.open(Access(read=True)), 0
        while data := await reader.read(size, MAX_IO_BYTES):
            size += len(data)
        return size

    async def open(self, access: Access) -> Handle:
        subject, text, known = self._subject, bytearray(), 0

        async def read(offset: int, count: int) -> bytes:
            nonlocal known
            while len(text) <= offset:
                first = known
                lines = await subject.session.ask(subject.home, GetEvents(subject.part.job, first))
                if not lines:
                    break
                text.extend(b"".join(lines[known - first :]))  # another read may have overtaken
                known = max(known, first + len(lines))
            return bytes(text[offset : offset + count])

        return Reader(read)
