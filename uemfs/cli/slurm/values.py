"""Times, sizes, counts and lists of hosts, as Slurm reads and writes them."""

import math
import re
import time
from collections.abc import Iterable
from itertools import groupby

from uemfs.cli.parser import Misuse

MIB = 1 << 20

_MOST_HOSTS = 100_000
_UNITS_S = {"": 1, "second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}
_HOURS = {"midnight": "00:00", "noon": "12:00", "fika": "15:00", "teatime": "16:00"}


def invalid(option: str, text: str) -> Misuse:
    return Misuse(f"Invalid --{option} specification: {text!r}")


def parse_count(option: str, text: str, least: int = 1) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()) or int(text) < least:
        raise invalid(option, text)
    return int(text)


def parse_limit(text: str) -> int:
    """Seconds, rounded up to minutes. 0 is no limit."""
    if text.strip().lower() in ("infinite", "unlimited", "-1"):
        return 0
    found = re.fullmatch(r"(?:(\d{1,6})-)?(\d{1,9}(?::\d{1,9}){0,2})", text.strip(), re.ASCII)
    if not found:
        raise invalid("time", text)
    parts = list(map(int, found[2].split(":")))
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    seconds = int(found[1] or 0) * 86400 + sum(a * b for a, b in zip(parts, units, strict=False))
    return math.ceil(seconds / 60) * 60


def parse_mib(option: str, text: str) -> int:
    if not (found := re.fullmatch(r"(\d{1,12})(?:([KMGT])B?)?", text.strip().upper(), re.ASCII)):
        raise invalid(option, text)
    return math.ceil(int(found[1]) * 1024.0 ** ("KMGT".index(found[2] or "M") - 1))


def parse_moment(option: str, text: str, *, ahead: bool) -> float:
    """Unix time. A bare time of day is today's, or with `ahead` the next one."""
    word, now = text.strip().lower(), time.time()
    if found := re.fullmatch(r"now(?:([+-]\d{1,9})(second|minute|hour|day|week|)s?)?", word):
        return now + int(found[1] or 0) * _UNITS_S[found[2] or ""]
    day = time.localtime(now + 86400 * (word == "tomorrow"))[:3]
    word = "00:00" if word in ("today", "tomorrow") else _HOURS.get(word, word)
    dates = ("%Y-%m-%d", "%m/%d/%y", "%m%d%y")
    hours = ("%H:%M", "%H:%M:%S", "%I:%M%p", "%I%p")
    both = (f"{date}{gap}{hour}" for date in dates for gap in "t-" for hour in hours)
    for form in (*hours, *dates, *both):
        try:
            parts = time.strptime(word, form)
        except ValueError:
            continue
        moment = time.mktime((*(day if form in hours else parts[:3]), *parts[3:6], 0, 0, -1))
        is_past = ahead and form in hours and moment < now and text.lower() != "today"
        return moment + 86400 * is_past
    raise invalid(option, text)


def duration(seconds: float, *, padded: bool = False) -> str:
    """Like `5:03` and `1:05:03`, or `padded` like `00:05:03`; with days, `2-01:05:03`."""
    minutes, rest = divmod(max(0, int(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 24:
        return f"{hours // 24}-{hours % 24:02}:{minutes:02}:{rest:02}"
    if padded:
        return f"{hours:02}:{minutes:02}:{rest:02}"
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"


def size(mib: int) -> str:
    for unit in "MGT":
        if not mib or mib % 1024 or unit == "T":
            break
        mib //= 1024
    return f"{mib}{unit}" if mib else "0"


def expanded(hosts: str) -> list[str]:
    from uemfs.registry.providers.hostlist import expand  # slow to import

    try:
        return expand(hosts, _MOST_HOSTS)
    except ValueError as error:
        raise Misuse(f"Invalid hostlist {hosts!r}: {error}") from None


def folded(hosts: Iterable[str]) -> str:
    """Like `n[1-3,7],login`, in the order given."""
    parts = []
    for stem, group in groupby(hosts, lambda it: it.rstrip("0123456789")):
        names = list(group)
        if len(names) == 1 or stem in names:
            parts += names
            continue
        runs: list[list[str]] = []
        for digits in (it[len(stem) :] for it in names):
            if runs and digits == str(int(runs[-1][1]) + 1).zfill(len(runs[-1][0])):
                runs[-1][1] = digits
            else:
                runs.append([digits, digits])
        parts.append(f"{stem}[{','.join(a if a == b else f'{a}-{b}' for a, b in runs)}]")
    return ",".join(parts)


def repeated(counts: Iterable[int]) -> str:
    """Like `2(x3),1`."""
    runs = ((count, len(list(group))) for count, group in groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
