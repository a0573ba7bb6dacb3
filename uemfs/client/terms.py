"""The terms that clients add to those that they are given. `uem run` imports this."""

from __future__ import annotations

import os

TYPE_CHECKING = False  # spares `uem run` the import of typing
if TYPE_CHECKING:
    from collections.abc import Sequence

    from uemfs.client.text import Word

RUN_OPTIONS = "UEM_RUN_OPTIONS"  # those of `uem batch` that are for the script's `uem run`


def has_term(terms: str, key: str) -> bool:
    return f"/{key}=" in f"/{terms.lower()}"


def with_cpus(terms: str, needed: int) -> str:
    return f"{terms}/cpus={needed}" if needed > 1 and not has_term(terms, "cpus") else terms


def with_like(terms: str, name: str | None, argv: Sequence[Word]) -> str:
    """`mem=auto` goes by the job's name, which one that is placed before its command lacks."""
    if not has_term(terms, "mem") or not (name or argv):
        return terms
    like = (name or os.path.basename(argv[0])).replace("/", "%2F")
    return "/".join(f"{it}:{like}" if it.lower() == "mem=auto" else it for it in terms.split("/"))


def in_allocation(terms: str) -> str:
    """In a batch script, the terms for a part of its allocation, or for all. Elsewhere empty.

    Other jobs may have inherited the variable, so it counts only if it names this job.
    """
    whole = os.environ.get("UEM_ALLOCATION", "")
    inside, gpus = whole.partition("/")[0], whole.rpartition("/")[2]
    if inside != f"in={os.environ.get('UEM_JOB')}" or has_term(terms, "in"):
        return ""
    if not terms:
        return whole
    return f"{inside}/{terms}" if has_term(terms, "gpus") else f"{inside}/{terms}/{gpus}"
