"""Lists of hosts as Slurm and pdsh write them: `n[01-16,20],login`."""

import re
from itertools import product
from math import prod

from uemfs.registry.providers.options import MAX_NODES

_ITEM = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_GROUP = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"\s*(\d{1,18})\s*(?:-\s*(\d{1,18})\s*)?", re.ASCII)
# It is passed to ssh, which would take a leading dash for an option.
_HOST = re.compile(r"(?:\w[\w.-]*@)?(?:\w[\w.-]*|[0-9a-f]*:[0-9a-f.]*:[0-9a-f:.]*)", re.A | re.I)


def expand(text: str, most: int = MAX_NODES) -> list[str]:
    """Each host once, in order. Commas or white space part them. Raises ValueError."""
    if set("[]") & set(_ITEM.sub("", text)):
        raise ValueError(f"the brackets of {text[:80]!r} do not pair; write it like n[01-16]")
    hosts: dict[str, str] = {}
    for item in _ITEM.findall(text):
        for host in _expand_item(item, most):
            if not _HOST.fullmatch(host):
                hint = "; a port belongs in ~/.ssh/config" if re.search(r":\d+$", host) else ""
                raise ValueError(f"{host[:80]!r} cannot be a host's name{hint}")
            hosts.setdefault(host.lower(), host)
        if len(hosts) > most:
            raise _too_many(most)
    if not hosts:
        raise ValueError("it names no host; write it like n[01-16] or a,b,c")
    return list(hosts.values())


def _expand_item(item: str, most: int) -> list[str]:
    parts = _GROUP.split(item)
    choices = [_numbers(part, most) if place % 2 else [part] for place, part in enumerate(parts)]
    if prod(map(len, choices)) > most:
        raise _too_many(most)
    return list(map("".join, product(*choices)))


def _numbers(group: str, most: int) -> list[str]:
    numbers: list[str] = []
    for part in group.split(","):
        match = _RANGE.fullmatch(part)
        if not match:
            raise ValueError(f"[{group[:80]}] is not numbers and ranges, as in [01-16,20]")
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise ValueError(f"the range {part.strip()} is empty; put the smaller number first")
        if len(numbers) + last - first >= most:
            raise _too_many(most)
        numbers += (str(number).zfill(len(match[1])) for number in range(first, last + 1))
    return numbers


def _too_many(most: int) -> ValueError:
    return ValueError(f"a list may have {most} hosts at most")
