"""The terms that mean more than a test of a tag. Parsing, `info` and completion follow this."""

import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from uemfs.model import begin
from uemfs.model.names import is_job_id, split_element
from uemfs.model.units import parse_count, parse_time_limit

_APP = r"[\w.+-]{1,64}"


class TermSpec(NamedTuple):
    value: str  # as the manual writes it; empty for a bare word
    # The result goes into `Query.requests`; a bad value raises ValueError. With no parser, the
    # term is about nodes: it tests a tag, or reserves a counter.
    parse: Callable[[str], Any] | None = None
    merge: Callable[[Any, Any], Any] | None = None  # two values in one path; else they must agree
    habits: str = ""  # what users of other schedulers type for it
    reserved: bool = True  # no tag may have its name. False lets older tags of that name load


class NodeRange(NamedTuple):
    least: int
    most: int

    def __str__(self) -> str:
        return f"{self.least}..{self.most}"


def _node_count(text: str) -> int | NodeRange:
    first, dots, last = text.partition("..")
    if dots and not (first and last):
        raise ValueError("give the least and the most nodes, as in num=2..16")
    least, most = parse_count(first, least=1), parse_count(last or first, least=1)
    if least > most:
        raise ValueError("the range is empty; put the smaller number first")
    return NodeRange(least, most) if least < most else least


def app_name(text: str) -> str:
    if not re.fullmatch(_APP, text):
        raise ValueError("an application's name is up to 64 letters, digits, '_', '.', '+' and '-'")
    return text.lower()


def _job_id(text: str) -> str:
    if not is_job_id(text):
        raise ValueError(f"{text!r} is not a job id, which looks like root.12")
    return text.lower()


def _job_ids(text: str) -> tuple[str, ...]:
    """Of jobs, or of the elements of arrays."""
    ids = text.lower().split(",")
    for it in ids:
        _job_id(split_element(it)[0])
    return tuple(ids)


def _priority(text: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,9}", text):
        raise ValueError("a priority is a whole number of up to nine digits, as in 10 or -1")
    return int(text)


def _present(text: str) -> bool:
    return True


TERMS = {
    "cpus": TermSpec("N", habits="c cores ncpus ppn threads cpuspertask ntaskspernode"),
    "mem": TermSpec("SIZE", habits="memory ram mempercpu"),
    "gpus": TermSpec("N", habits="gres ngpus gpuspernode"),
    "name": TermSpec("NODE", habits="w node nodelist host hostname", reserved=False),
    "num": TermSpec("N", _node_count, habits="nodes nnodes numnodes n ntasks np select"),
    "time": TermSpec("DURATION", parse_time_limit, min, habits="t walltime timelimit runtime"),
    "after": TermSpec("ID", _job_ids, operator.add, habits="dependency depend afterok"),
    "afterany": TermSpec("ID", _job_ids, operator.add, reserved=False),
    "afternotok": TermSpec("ID", _job_ids, operator.add, reserved=False),
    "begin": TermSpec("TIME", begin.checked, habits="begintime starttime", reserved=False),
    "deadline": TermSpec("TIME", begin.checked, habits="dl due", reserved=False),
    "in": TermSpec("ID", _job_id),
    "beside": TermSpec("ID", _job_id, habits="overlap", reserved=False),
    "queue": TermSpec("NAME", str.lower, habits="p partition qos"),
    "priority": TermSpec("N", _priority, habits="prio", reserved=False),
    "app": TermSpec("NAME", app_name),
    "policy": TermSpec("NAME", str.lower),
    "spot": TermSpec("", _present),
    "malleable": TermSpec("", _present),
}
RESERVED_KEYS = frozenset(name for name, term in TERMS.items() if term.reserved)
# Those of release 0.1.0. A path that was stored then may test a tag by the name of any other.
FIRST_TERMS = frozenset(
    {"cpus", "mem", "gpus", "name", "num", "time", "after", "in", "queue", "app", "policy"}
    | {"spot", "malleable"}
)
DEPENDENCIES = {"after": "succeed", "afterany": "end", "afternotok": "fail"}
# A job's home sees to these, and then asks for nodes by the other terms.
CONDITIONS = frozenset({*DEPENDENCIES, "begin", "deadline"})


def term_for(word: str) -> str:
    """Our term for another scheduler's word, like "num=" for `nodes` or `-N`; or else empty."""
    word = word.lower().replace("-", "").replace("_", "")
    for name, term in TERMS.items():
        if term.habits and word in (name, *term.habits.split()):
            return f"{name}="
    return "cpus=all" if word == "exclusive" else ""
