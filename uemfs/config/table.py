"""Taking the keys of a table, in any letter case. A fault raises BadSetting, naming the key."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any, TypeVar

from uemfs.config import values

Key = str | int  # a number counts the tables of a list, from 1

T = TypeVar("T")
Default = TypeVar("Default")


class BadSetting(ValueError):
    def __init__(self, key: Key, fault: str) -> None:
        """With an empty key, the fault is that of the whole table."""
        super().__init__(key, fault)
        self.fault = fault
        self.keys = [] if key == "" else [key]  # the way to it through the file's tables

    @property
    def path(self) -> str:
        names = (f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.keys)
        return "".join(names).removeprefix(".")

    def __str__(self) -> str:
        return f"{self.path!r}: {self.fault}" if self.keys else self.fault


class UnknownKey(BadSetting):
    def __str__(self) -> str:
        return f"unknown key {self.path!r}; {self.fault}"


@contextmanager
def within(*keys: Key) -> Iterator[None]:
    """Any ValueError in the block is the fault of the value at those keys."""
    try:
        yield
    except ValueError as error:
        fault = error if isinstance(error, BadSetting) else BadSetting("", str(error))
        fault.keys[:0] = keys
        raise fault from None


class Table:
    """Each method takes one key. A reader is a function of a value that raises ValueError."""

    def __init__(self, contents: object) -> None:
        self._known: list[str] = []
        self._left: dict[str, tuple[str, Any]] = {}  # with the key as it is written
        for key, value in values.table(contents).items():
            if key.lower() in self._left:
                raise BadSetting(key, "it is set twice; letter case does not matter")
            self._left[key.lower()] = key, value

    def __contains__(self, key: str) -> bool:
        return key in self._left

    def take(self, key: str, read: Callable[[Any], T], default: Default) -> T | Default:
        self._known.append(key)
        if key not in self._left:
            return default
        written, value = self._left.pop(key)
        with within(written):
            return read(value)

    def text(self, key: str, default: str = "") -> str:
        return self.take(key, values.text, default)

    def words(self, key: str, default: tuple[str, ...] = ()) -> tuple[str, ...]:
        return self.take(key, values.words, default)

    def count(self, key: str, default: int, least: int = 0) -> int:
        return self.take(key, lambda value: values.count(value, least), default)

    def duration(self, key: str, default: float) -> float:
        return self.take(key, values.duration, default)

    def entries(self, key: str, read: Callable[[str, Any], T]) -> dict[str, T]:
        return self.take(key, lambda contents: entries(contents, read), None) or {}

    def take_the_rest(self, read: Callable[[str, Any], T]) -> dict[str, T]:
        """For a table whose keys the user chooses. They are given and returned in lower case."""
        found = {}
        for key in list(self._left):
            written, value = self._left.pop(key)
            with within(written):
                found[key] = read(key, value)
        return found

    def refuse_the_rest(self, advise: Callable[[str, Any], str] = lambda key, value: "") -> None:
        """`advise` may know better what was meant than the nearest key that was asked for."""
        for key, (written, value) in self._left.items():
            raise UnknownKey(written, advise(key, value) or suggestion(key, self._known))


def entries(contents: object, read: Callable[[str, Any], T]) -> dict[str, T]:
    return Table(contents).take_the_rest(read)


def fields(contents: object, readers: Mapping[str, Callable[[Any], Any]]) -> dict[str, Any]:
    """The keys that the table has, each read by its reader. Any other is refused."""
    table = Table(contents)
    given = [key for key in readers if key in table]
    found = {key: table.take(key, read, None) for key, read in readers.items()}
    table.refuse_the_rest()
    return {key: found[key] for key in given}


def suggestion(key: str, known: Collection[str]) -> str:
    if close := get_close_matches(key, known, n=1):
        return f"did you mean {close[0]}?"
    return f"choose from {', '.join(known)}" if known else "there are none to set"
