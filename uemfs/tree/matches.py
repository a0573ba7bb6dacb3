"""The nodes and jobs that a query matches, and the files that speak for all of them at once."""

import asyncio
import errno
import time
from dataclasses import dataclass, replace
from functools import partial

from uemfs.model import describe, tags
from uemfs.model.commands import Command
from uemfs.model.names import home_of
from uemfs.model.query import Terms, parse
from uemfs.model.record import Record
from uemfs.model.units import format_count
from uemfs.ninep.files import Entry
from uemfs.peer.messages.home import CommandJob, Part
from uemfs.peer.messages.registry import Explain, Fetch, Homes, Select, Sense
from uemfs.peer.messages.search import FindJobs
from uemfs.peer.messages.server import CommandServer
from uemfs.tree.ctl import Ctl
from uemfs.tree.kinds import Makers, Text, directories
from uemfs.tree.visit import Visit

COMMANDS_AT_ONCE = 64
BREATH_MATCHES = 200  # others get their turn after this many

_UNENDED = "state=new,queued,running,stopped"
_FOR_THE_UNENDED = ("kill", "signal", "stop", "start", "eof", "detach")
_SHARES = ("cpus", "mem", "gpus")

Info = dict[str, str]


@dataclass(frozen=True)
class Matches:
    visit: Visit
    terms: Terms
    sense: Sense  # only a search matches jobs

    def narrowed(self, *terms: str) -> "Matches":
        """Raises EINVAL for a term that is malformed."""
        return replace(self, terms=parse((*self.terms, *terms)).terms)

    def admits(self, *kinds: str) -> bool:
        on_kind = [term for term in parse(self.terms).searches if term.key == "kind"]
        return any(all(term.holds({"kind": kind}) for term in on_kind) for kind in kinds)

    async def nodes(self, limit: int | None = None, among: Terms | None = None) -> list[str]:
        if not self.admits("node", "registry"):
            return []
        return await self.visit.ask_top(Select(self.terms, self.sense, limit, among))

    async def jobs(self, *keys: str, limit: int | None = None) -> list[Info]:
        """Their `info`, or only some keys of it. Those of a home that is away are left out."""
        if self.sense != "search" or not self.admits("job"):
            return []
        visit, request = self.visit, FindJobs(self.terms, keys or None, limit)
        answers = await visit.host.mesh.scatter(await visit.ask_top(Homes()), request, visit.caller)
        found = (answers[home] for home in sorted(answers))
        return [info for infos in found if isinstance(infos, list) for info in infos]

    async def job_entries(self) -> list[Entry]:
        return directories(job["id"] for job in await self.jobs("id"))

    async def names(self) -> list[str]:
        return [*await self.nodes(), *(job["id"] for job in await self.jobs("id"))]

    async def exist(self) -> bool:
        return bool(await self.nodes(limit=1) or await self.jobs("id", limit=1))

    def files(self) -> Makers:
        texts = {"info": self._info, "status": self._status, "jobs": self._shares, "why": self.why}
        files: Makers = {name: partial(Text, make) for name, make in texts.items()}
        return {"ctl": partial(Ctl, self._command), **files}

    async def why(self) -> str:
        text = await self.visit.ask_top(Explain(self.terms, self.sense))
        if self.sense == "search" and self.admits("job"):
            count = len(await self.jobs("id"))
            text = f"{text.rstrip()} and {format_count(count, 'job')}\n"
        return "".join(f"{tags.escape(line)}\n" for line in text.rstrip("\n").split("\n"))

    async def _records(self) -> list[Record]:
        return await self.visit.ask_top(Fetch(await self.nodes()))

    async def _info(self) -> str:
        infos = [(record.name, record.info) for record in await self._records()]
        infos += [(job["id"], job) for job in await self.jobs()]
        parts = []
        for number, (name, info) in enumerate(infos, 1):
            parts.append(tags.render(info, f"{name} "))
            if number % BREATH_MATCHES == 0:
                await asyncio.sleep(0)
        return "".join(parts)

    async def _status(self) -> str:
        lines = [describe.server_status(record, time.time()) for record in await self._records()]
        jobs = await self.jobs("id", "state", "nodes", "exit", "reason")
        return "".join([*lines, *map(describe.job_status, jobs)])

    async def _shares(self) -> str:
        """A node that is full matches a request no longer, yet what fills it is what is asked."""
        nodes = self if self.sense == "search" else replace(self, sense="could")
        rows = {
            (job, record.name): [claim.user, *(str(claim.amounts.get(it, 0)) for it in _SHARES)]
            for record in await nodes._records()
            for job, claim in record.claims.items()
        }
        for job in await self.narrowed(_UNENDED).jobs("id", "user", "nodes", *_SHARES):
            for node in filter(None, job["nodes"].split(",")):
                rows.setdefault((job["id"], node), [job[key] for key in ("user", *_SHARES)])
        return "".join(
            f"{job} {tags.escape(user)} {node} {' '.join(shares)}\n"
            for (job, node), (user, *shares) in rows.items()
        )

    async def _command(self, command: Command) -> None:
        command.check("job", "node", "server")
        answers: dict[str, OSError | None] = {}
        if command.is_for("node", "server"):
            mesh, caller = self.visit.host.mesh, self.visit.caller
            answers |= await mesh.scatter(await self.nodes(), CommandServer(command), caller)
        elif self.sense != "search" or not self.admits("job"):
            raise OSError(
                errno.EINVAL,
                f"{command.verb!r} is for a job, and this ctl commands nodes;"
                " write it to clone, or to a job's own ctl",
            )
        if command.is_for("job"):
            answers |= await self._command_jobs(command)
        if self.terms and not (
            answers or (command.is_for("job") and await self.jobs("id", limit=1))
        ):
            kind = "job" if command.is_for("job") else "node"
            raise OSError(
                errno.ENOENT,
                f"`{command.verb}` reached nothing, since no {kind} matches now;"
                " `ls` shows the matches, and `jobs` what runs on them",
            )
        if failures := {name: error for name, error in sorted(answers.items()) if error}:
            name, first = next(iter(failures.items()))
            count = f"{len(failures)} of {len(answers)} failed; " if len(answers) > 1 else ""
            raise OSError(first.errno, f"{count}{name}: {first.strerror}")

    async def _command_jobs(self, command: Command) -> dict[str, OSError | None]:
        matches = self.narrowed(_UNENDED) if command.verb in _FOR_THE_UNENDED else self
        waiting = [job["id"] for job in await matches.jobs("id")]
        answers: dict[str, OSError | None] = dict.fromkeys(waiting)

        async def work() -> None:
            while waiting:
                job = waiting.pop()  # the youngest first, lest a kill make room for it to start
                try:
                    await self.visit.tell(home_of(job), CommandJob(Part(job), command))
                except OSError as error:
                    is_too_late = error.errno == errno.ENOENT and command.verb not in ("exec", "sh")
                    answers[job] = None if is_too_late or error.errno == errno.ESRCH else error

        await asyncio.gather(*(work() for _ in range(min(len(waiting), COMMANDS_AT_ONCE))))
        return answers
