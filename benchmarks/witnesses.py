"""Jobs that leave marks of what they did, and the judging of what uemfs says of them."""

import random
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

_AWAY = re.compile(r"the node (\S+) was away for")
_LEASE = "its home was away for too long before it started"


@dataclass(frozen=True)
class Witness:
    marks: Path  # each member appends `start RANK` and `end RANK`
    size: int
    lines: int  # that each member prints, half before its pause and half after
    input_lines: int  # that it copies first
    pause_s: float
    status: int
    retry: int
    is_confined: bool  # in a cgroup of its own, by a limit on memory
    lingers: bool  # it leaves a daemon, which must die with it
    is_killed: bool  # by its user, soon after its submission

    @classmethod
    def drawn(cls, draw: random.Random, marks: Path, may_read: bool) -> "Witness":
        pause_s = draw.choices((0, 0.2, 2), (80, 17, 3))[0]
        retry = 2 * (draw.random() < (0.5 if pause_s else 0.05))  # the slow are lost most often
        return cls(
            marks,
            size=draw.choices((1, 2, 3), (16, 3, 1))[0],
            lines=draw.choices((2, 200, 40_000), (70, 28, 2))[0],
            input_lines=draw.choices((0, 10, 40_000), (70, 27, 3))[0] * may_read,
            pause_s=pause_s,
            status=0 if retry else draw.choice((0, 0, 0, 3, 42)),
            retry=retry,
            is_confined=draw.random() < 0.1,
            lingers=draw.random() < 0.05,
            is_killed=draw.random() < 0.03,
        )

    @property
    def terms(self) -> str:
        return f"num={self.size}" + "/mem=64M" * self.is_confined

    @property
    def script(self) -> str:
        count, half = f'seq -f "$UEM_RANK {self.marks.name} %.0f"', self.lines // 2
        steps = [
            f"echo start $UEM_RANK >> {self.marks}",
            self.lingers and "setsid -f sleep 1d",
            self.input_lines and 'sed "s/^/$UEM_RANK /"',
            f"{count} {half}",
            self.pause_s and f"sleep {self.pause_s}",
            f"{count} {half + 1} {self.lines}",
            f"echo end $UEM_RANK >> {self.marks}",
            f"exit {self.status}",
        ]
        return "; ".join(filter(None, steps))

    @property
    def input(self) -> bytes:
        return b"".join(b"input %d\n" % number for number in range(self.input_lines))

    def output_of(self, rank: int) -> bytes:
        own = (f"{self.marks.name} {it + 1}\n".encode() for it in range(self.lines))
        return b"".join(b"%d " % rank + line for line in (*self.input.splitlines(True), *own))

    def marks_left(self) -> Counter[str]:
        return Counter(self.marks.read_text().splitlines() if self.marks.exists() else ())


@dataclass(frozen=True)
class Testimony:
    """What uemfs says of a job that has ended."""

    info: dict[str, str]
    exit: int  # from `wait`
    output: bytes
    retried: list[str]  # the reasons in its events

    @property
    def absentees(self) -> list[str]:
        """The nodes on whose absence it blames something."""
        return _AWAY.findall(" ".join([self.info["reason"], *self.retried]))

    @property
    def blames_its_home(self) -> bool:
        return _LEASE in self.info["reason"]


def ran_too_often(witness: Witness, runs: int) -> bool:
    return max(witness.marks_left().values(), default=0) > runs


def untruth(witness: Witness, said: Testimony) -> str:
    """What is wrong with the job's state and status, or nothing."""
    state, reason, marks = said.info["state"], said.info["reason"], witness.marks_left()
    if said.info["exit"] != str(said.exit):
        return f"`wait` gave {said.exit}, and `info` {said.info['exit']}"
    if len(said.retried) > witness.retry or not all(map(_AWAY.search, said.retried)):
        return f"it was run again because {said.retried}"
    if state in ("done", "failed"):
        if not all(marks[f"end {rank}"] for rank in range(witness.size)):
            return f"it is {state} ({reason}), though its marks are {dict(marks)}"
        if (said.exit, state == "done") != (witness.status, witness.status == 0):
            return f"it is {state} with {said.exit}, though it exited with {witness.status}"
        return ""
    is_lost = state == "lost" and said.exit == 255 and _AWAY.search(reason)
    is_killed = state == "killed" and witness.is_killed and "killed by" in reason
    return "" if is_lost or is_killed or said.blames_its_home else f"it is {state}: {reason}"


def is_garbled(witness: Witness, said: Testimony) -> bool:
    """Each member's output must be whole if it ran to its end, and else the start of that.

    After a retry only the last run's is known.
    """
    is_whole = said.info["state"] in ("done", "failed")
    lines = said.output.splitlines(True)
    ranks = [b"%d " % rank for rank in range(witness.size)]
    parts = [b"".join(line for line in lines if line.startswith(rank)) for rank in ranks]
    pairs = [(part, witness.output_of(rank)) for rank, part in enumerate(parts)]
    if said.retried:
        return is_whole and not all(part.endswith(wanted) for part, wanted in pairs)
    if is_whole:
        return sum(map(len, parts)) != len(said.output) or any(a != b for a, b in pairs)
    return not all(wanted.startswith(part.removesuffix(b"\n")) for part, wanted in pairs)
