"""Numbers, sizes and durations as people type them. Bad ones raise ValueError."""

import re

_NUMBER = r"(?:\d{1,20}(?:\.\d{1,20})?|\.\d{1,20})"
_QUANTITY = re.compile(rf"(-?{_NUMBER}) ?(?:([kmgtp])i?)?b?", re.IGNORECASE | re.ASCII)
_CLOCK = re.compile(r"(?:(\d{1,5})-)?(\d{1,6}):([0-5]\d):([0-5]\d)", re.ASCII)
_SECONDS = {
    "ms": 0.001,
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86400),
}
_SPAN = re.compile(rf"({_NUMBER}) ?({'|'.join(_SECONDS)})(?![a-z]) ?", re.IGNORECASE | re.ASCII)
_MONTHS = re.compile(rf"({_NUMBER}) ?M(?: ?{_NUMBER} ?[dDwW][a-zA-Z]*)*", re.ASCII)
_PREFIXES = "kmgtp"


class Months(ValueError):
    """A duration whose M may have been meant as months."""


def quantity(text: str) -> float | None:
    """The value of a number or size, or None if the text is neither."""
    match = _QUANTITY.fullmatch(text)
    if not match:
        return None
    digits, prefix = match.groups()
    scale: int = 1024 ** (_PREFIXES.index(prefix.lower()) + 1) if prefix else 1
    return (float(digits) if "." in digits else int(digits)) * scale


def parse_size(text: str) -> int:
    value = quantity(text.strip())
    if value is None or value < 0:
        raise ValueError(f"{text!r} is not a size; write it like 512M or 4G")
    return int(value)


def parse_count(text: str, least: int = 0) -> int:
    value = quantity(text.strip())
    if value is None or value < least or value != int(value):
        raise ValueError(f"{text!r} is not a whole number of at least {least}")
    return int(value)


def parse_duration(text: str, most_months: float = 0) -> float:
    """Seconds, from `90s`, `1h30m`, `7 days`, `1:30:00` or `2-00:00:00`.

    Where up to `most_months` would make sense, a capital M could mean them, and is refused.
    """
    text = text.strip()
    if (months := _MONTHS.fullmatch(text)) and 0 < float(months[1]) <= most_months:
        as_minutes, as_days = f"{months[1]}min", f"{float(months[1]) * 30:g}d"
        raise Months(f"{text!r} is ambiguous (minutes or months); write {as_minutes} or {as_days}")
    if clock := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    if text and not _SPAN.sub("", text):
        return sum(float(count) * _SECONDS[unit.lower()] for count, unit in _SPAN.findall(text))
    fault = "is ambiguous" if re.fullmatch(r"[\d.:]+", text) else "is not a duration"
    raise ValueError(f"{text!r} {fault}; write it like 90s, 10m, 2h, 1d or 1:30:00")


def parse_time_limit(text: str) -> float:
    if seconds := parse_duration(text):
        return seconds
    raise ValueError("a time limit must be above zero")


def format_number(value: float) -> str:
    return f"{value:.3f}".rstrip("0").rstrip(".")


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def format_size(size: int) -> str:
    for power, prefix in reversed(list(enumerate(_PREFIXES.upper(), 1))):
        if size >= 1024**power:
            return f"{size / 1024**power:.1f}".removesuffix(".0") + prefix
    return str(size)
