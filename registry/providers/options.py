"""A table `[providers.NAME]`: the keys that all providers have."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uemfs import interpreter
from uemfs.config import values
from uemfs.config.table import BadSetting, Table, entries
from uemfs.model import tags
from uemfs.model.resources import Amounts

DEFAULT_NODES = 16
MAX_NODES = 1024
MAX_NAME_CHARS = 32  # which leaves room for the numbers in its nodes' names

# The names by which the providers' interface knows them.
Options = Table
BadOption = BadSetting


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
        "mem": options.take("mem", values.memory, 0),
        "gpus": options.count("gpus", 0),
    }
    settings = Settings(
        name=name,
        kind=options.text("kind", name).lower(),
        directory=directory / Path(options.text("dir", ".")).expanduser(),
        nodes=options.count("nodes", 0, least=1),
        keep=options.count("keep", 0),
        idle_s=options.duration("idle", 60),
        time_s=options.take("time", values.time_limit, math.inf),
        patience_s=options.take("patience", values.positive_duration, 300),
        backoff_s=options.take("backoff", values.positive_duration, 5),
        sizes={key: size for key, size in sizes.items() if size},
        counters=options.take("counters", _counters, {}),
        tags=options.take("tags", _tags, {}),
        uem=options.words("uem", tuple(interpreter.command("uemfs"))),
        scratch=options.text("scratch"),
    )
    if settings.nodes > MAX_NODES:
        raise BadOption("nodes", f"it may be {MAX_NODES} at most")
    if not settings.uem:
        raise BadOption("uem", "name a program, or remove the line for the default")
    return settings


def _tags(value: Any) -> dict[str, str]:
    if isinstance(value, dict):
        return tags.from_config(value)
    return tags.from_words(values.words(value), tags.NODE_KEYS)


def _counters(value: Any) -> Amounts:
    counts = entries(value, lambda _, count: values.count(count))
    return {tags.checked_key(key, tags.NODE_KEYS): count for key, count in counts.items()}
