"""Starting a pipeline in a job that has its nodes."""

import os
import subprocess
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from uemfs.client.job import Job, send, start
from uemfs.client.session import Session
from uemfs.client.text import command
from uemfs.interpreter import BLOCK_SIGINT, UNBLOCK_SIGINT
from uemfs.model.placeholders import escaped
from uemfs.node.shepherd.engine.shell import Shell
from uemfs.push.member import described
from uemfs.push.plan import PipelinePlan, Stage, StageMember
from uemfs.push.records import GROUP, Format, Records
from uemfs.push.shell import ScriptError
from uemfs.push.spec import VARIABLE, PipelineSpec, bytes_of

if TYPE_CHECKING:
    from uemfs.client.job import Stream


def record_module(name: str) -> tuple[str, str | None]:
    """A file and its text, which goes along; or an installed module, which the nodes need too."""
    if "/" in name or name.endswith(".py"):
        from importlib.util import decode_source

        with open(name, "rb") as file:
            try:
                return name, decode_source(file.read(1 << 20))
            except (SyntaxError, UnicodeError) as error:
                raise ValueError(f"{name} is no Python source: {error}") from None
    from importlib.metadata import entry_points

    installed = {point.name.lower(): point.module for point in entry_points(group=GROUP)}
    if name.lower() not in installed:
        choices = ", ".join([*sorted(installed), "or a file such as ./merge.py"])
        raise ValueError(f"no record module is named {name!r}; choose {choices}")
    return installed[name.lower()], None


def check_records(records: Records) -> None:
    try:
        Format(records)
    except Exception as error:
        fault = described(error, records.module)
        raise ValueError(f"the record module {records.module} cannot be used: {fault}") from None


def check_syntax(stages: Iterable[Stage]) -> None:
    """Ask the shell, so that a syntax error in one stage is found before any stage has run."""
    if not (bash := Shell(dict(os.environb)).bash):
        return  # the nodes may have it, and /bin/sh would refuse what it can read
    for stage in stages:
        text = bytes_of("\n" * (stage.line - 1) + stage.command)
        shell = subprocess.run([bash, "--norc", "-nc", "--", text, "bash"], capture_output=True)
        if shell.returncode:
            said = shell.stderr.decode(errors="replace").partition("\n")[0]
            raise ScriptError(stage.line, f"bash cannot read `{stage.title}` ({said})")


def launch(
    session: Session,
    job: Job,
    plan: PipelinePlan,
    spec: PipelineSpec,
    python: str | None,
    has_input: bool,
) -> None:
    """Splice its ranks and start it."""
    for rank in range(plan.ranks):
        splices = [
            command("splice", f"{job.id}/{plan.rank_of[sender]}", str(from_fd), str(to_fd))
            for sender, receiver, from_fd, to_fd in plan.links
            if to_fd and plan.rank_of[receiver] == rank
        ]
        if splices:
            send(Job(session, f"{job.id}/{rank}"), b"".join(splices))
    settings = [["tag", "name=push"], ["failfast"], ["env", f"{VARIABLE}={spec.packed()}"]]
    settings += [["dir", "/"]] if spec.directory else []  # which every node has
    # A stage's shell keeps it, symlinks and all, if it leads to where the stage runs.
    settings += [["env", f"PWD={escaped(os.environ['PWD'])}"]] if "PWD" in os.environ else []
    settings += [] if has_input else [["stdin", os.devnull]]
    # This word is only for those who look at the job's `command`.
    outline = " ".join(f"{it.operator} {it.title}" for it in plan.stages).removeprefix("| ")
    try:
        start(job, [*_rank_command(python), outline], settings)
    except (FileNotFoundError, PermissionError) as error:
        if "cannot run" not in str(error.strerror):
            raise
        remedy = "name a Python on the nodes that has uemfs with --python"
        raise OSError(error.errno, f"{error.strerror}; {remedy}") from None


def _rank_command(python: str | None) -> list[str]:
    if python is None:
        return ["%{python}", BLOCK_SIGINT, "-I", "-m", "uemfs.push.rank"]
    # The user's Python may find uemfs through the environment, which -I would ignore. That uemfs
    # may be of a release whose rank does not unblock SIGINT.
    code = f"{UNBLOCK_SIGINT}; from uemfs.push.rank import main; raise SystemExit(main())"
    return [os.path.abspath(python) if "/" in python else python, BLOCK_SIGINT, "-P", "-c", code]


class PipelineJob(Job):
    """Its input is the first stage's, and its output is the last stage's, byte for byte."""

    def __init__(self, session: Session, job: Job, plan: PipelinePlan) -> None:
        super().__init__(session, job.id)
        self._first = Job(session, f"{job.id}/{plan.rank_of[StageMember(0, 0)]}")
        self._last = Job(session, f"{job.id}/0")

    def feed(self, data: bytes | Iterable[bytes], *, end: bool = True) -> None:
        self._first.feed(data, end=end)

    def stream(
        self, name: "Stream" = "stdout", *, follow: bool = True, task: int | None = None
    ) -> Iterator[bytes]:
        return Job.stream(self._last if name == "stdout" else self, name, follow=follow, task=task)
