"""The values of --since and --until."""

import re
from contextlib import suppress
from datetime import datetime
from math import inf

from uemfs.cli.parser import Misuse
from uemfs.model.units import parse_duration


def moment(option: str, text: str, now: float) -> float:
    with suppress(ValueError):
        return now - parse_duration(re.sub("(?i)ago$", "", text), most_months=inf)
    with suppress(ValueError, OverflowError):
        return float(text[1:]) if text[:1] == "@" else datetime.fromisoformat(text).timestamp()
    raise Misuse(
        f"--{option} {text!r} is not a time; write it like 90m, 2d, 2025-03-01, 2025-03-01T14:30"
        " or @1740839400"
    )
