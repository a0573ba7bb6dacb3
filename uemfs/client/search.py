"""Searches of the tree. While a server is away they raise Incomplete, which has the rest."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from uemfs.client.session import Session
from uemfs.client.text import join, parse_infos
from uemfs.ninep.blocking import AttachedTree
from uemfs.ninep.incomplete import Incomplete

T = TypeVar("T")


def search(look: Callable[[str], list[T]], *names: str) -> list[T]:
    """What `look` finds at that path of a search. Finding nothing adds no line to `errors`."""
    with suppress(FileNotFoundError):
        return look(join("proc/.query", *names))
    return []


def infos(session: Session, *terms: str) -> list[dict[str, str]]:
    return search(lambda path: session.repeat(lambda root: _infos(root, path)), *terms, "info")


def partly(find: Callable[[], list[T]]) -> tuple[list[T], Incomplete | None]:
    """What there is, and the error if that is not all."""
    try:
        return find(), None
    except Incomplete as error:
        return error.found, error


def _infos(root: AttachedTree, path: str) -> list[dict[str, str]]:
    file, data = root.open(path, os.O_RDONLY), bytearray()
    try:
        while piece := file.read(len(data), file.max_io):
            data += piece
    except ConnectionError:
        raise
    except OSError as error:
        raise Incomplete(error.errno, error.strerror, parse_infos(bytes(data))) from None
    finally:
        file.abandon()
    return parse_infos(bytes(data))
