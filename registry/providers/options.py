"""A table `[providers.NAME]`: the keys that all providers have, and reading a provider's own."""

import difflib
import math
import shlex
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from uemfs.model import tags, units
from uemfs.model.resources import Amounts

DEFAULT_NODES = 16
MAX_NODES = 1024
MAX_NAME_CHARS = 32  # which leaves room for the numbers in its nodes' names

T = TypeVar("T")


class BadOption(ValueError):
    def __init__(self, key: str, fault: str) -> None:
        super().__init__(fault)
        self.key = key


class Options:
    """Each method takes one key, and raises BadOption. A key that nobody takes is refused."""

    def __init__(self, table: Mapping[str, Any]) -> None:
        self._left: dict[str, Any] = {}
        self._known: list[str] = []
        for key, value in table.items():
            if key.lower() in self._left:
                raise BadOption(key, "it is set twice; letter case does not matter")
            self._left[key.lower()] = value

    def take(self, key: str, read: Callable[[Any], T], default: T) -> T:
        """`read` raises ValueError."""
        self._known.append(key)
        if key not in self._left:
            return default
        try:
            return read(self._left.pop(key))
        except ValueError as error:
            raise BadOption(key, str(error)) from None

    def text(self, key: str, default: str = "") -> str:
        return self.take(key, text, default)

    def words(self, key: str, default: tuple[str, ...] = ()) -> tuple[str, ...]:
        """A list, or text that is split as a shell would."""
        return self.take(key, _words, default)

    def count(self, key: str, default: int, least: int = 0) -> int:
        return self.take(key, lambda value: units.parse_count(str(value), least), default)

    def duration(self, key: str, default: float) -> float:
        return self.take(key, lambda value: units.parse_duration(str(value)), default)

    def refuse_the_rest(self) -> None:
        for key in self._left:
            nearest = difflib.get_close_matches(key, self._known, n=1)
            hint = f"did you mean {nearest[0]}?" if nearest else f"use {', '.join(self._known)}"
            raise BadOption(key, f"this provider has no such key; {hint}")


@dataclass(frozen=True)
class Settings:
    name: str
    kind: str
    directory: Path  # where its commands run
    nodes: int  # the most at once; 0 leaves it to the provider
    keep: int  # so many are kept though idle
    idle_s: float
    time_s: float  # how long an allocation lasts; infinite leaves it to the provider
    patience_s: float  # from an allocation's start until its nodes have joined
    backoff_s: float  # after the first failure
    sizes: Amounts  # of `cpus`, `mem` and `gpus`, those that are given
    counters: Amounts
    tags: dict[str, str]
    uem: tuple[str, ...]  # the command on its nodes
    scratch: str  # where on its nodes a daemon makes its directory


def common(name: str, options: Options, directory: Path) -> Settings:
    sizes = {
        "cpus": options.count("cpus", 0, least=1),
        "mem": options.take("mem", _memory, 0),
        "gpus": options.count("gpus", 0),
    }
    settings = Settings(
        name=name,
        kind=options.text("kind", name).lower(),
        directory=directory / Path(options.text("dir", ".")).expanduser(),
        nodes=options.count("nodes", 0, least=1),
        keep=options.count("keep", 0),
        idle_s=options.duration("idle", 60),
        time_s=options.duration("time", math.inf),
        patience_s=options.duration("patience", 300),
        backoff_s=options.duration("backoff", 5),
        sizes={key: size for key, size in sizes.items() if size},
        counters=options.take("counters", _counters, {}),
        tags=options.take("tags", _tags, {}),
        uem=options.words("uem", (sys.executable, "-P", "-m", "uemfs")),
        scratch=options.text("scratch"),
    )
    if settings.nodes > MAX_NODES:
        raise BadOption("nodes", f"it may be {MAX_NODES} at most")
    for key in ("time", "patience", "backoff"):
        if getattr(settings, f"{key}_s") <= 0:
            raise BadOption(key, "it must be above zero")
    if not settings.uem:
        raise BadOption("uem", "name a program, or remove the line for the default")
    return settings


def text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError("expected text in quotes, which is not empty and holds no NUL")
    return value.strip()


def _words(value: Any) -> tuple[str, ...]:
    words = shlex.split(value) if isinstance(value, str) else value
    if not isinstance(words, list) or not all(type(it) in (str, int) for it in words):
        raise ValueError('expected a list of words, like ["-p", "debug"]')
    if any("\0" in str(word) for word in words):
        raise ValueError("a word cannot hold a NUL")
    return tuple(map(str, words))


def _memory(value: Any) -> int:
    size = units.parse_size(str(value))
    if size < 1 << 20:
        raise ValueError(f"no node has only {size} bytes; give a unit, as in 64G")
    return size


def _tags(value: Any) -> dict[str, str]:
    if isinstance(value, dict):
        return tags.from_config(value)
    return tags.from_words(_words(value), tags.NODE_KEYS)


def _counters(value: Any) -> Amounts:
    if not isinstance(value, dict):
        raise ValueError("expected a table, like { licence = 2 }")
    return {
        tags.checked_key(key, tags.NODE_KEYS): units.parse_count(str(count))
        for key, count in value.items()
    }
