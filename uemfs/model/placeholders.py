"""Placeholders such as `%{rank}`. Doubled braces, as in `%{{size}}`, make one plain text."""

import re
from collections.abc import Mapping

_NAME = "(?:rank|size|node|job|mac|python|task|array)"
_PLACEHOLDER = re.compile(rf"%\{{(?:({_NAME})|(\{{+{_NAME}\}}+))\}}")
_ESCAPABLE = re.compile(rf"%(\{{+{_NAME}\}}+)")


def filled(text: str, facts: Mapping[str, str]) -> str:
    """A placeholder that has no value stays as it is."""
    return _PLACEHOLDER.sub(lambda it: f"%{it[2]}" if it[2] else facts.get(it[1], it[0]), text)


def escaped(text: str) -> str:
    """What `filled` turns into this text."""
    return _ESCAPABLE.sub(r"%{\1}", text)
