"""The SQLite database in which a daemon keeps what must outlive it."""

import asyncio
import contextlib
import errno
import fcntl
import functools
import logging
import math
import os
import secrets
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

FORMAT = 1
BALLAST_BYTES = 2 << 20  # given up when the disk fills, so that jobs' ends can still be recorded
LEAST_FREE_BYTES = 4 << 20  # with less, no new jobs are taken
FULL_DISK_LOG_PAGES = 16

T = TypeVar("T")

log = logging.getLogger(__name__)


class Database:
    """Each write is committed when it returns: it survives SIGKILL, though not a power cut."""

    def __init__(self, directory: Path, name: str) -> None:
        directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._lock = _lock(directory)
        self._ballast = directory / "ballast"
        self._path = directory / "state.db"
        self._path.touch(0o600)
        self._flushing, self._flushed = asyncio.Lock(), 0
        self._sqlite = sqlite3.connect(self._path, isolation_level=None)
        with self._translated():
            self._prepare()
        self.restore_ballast()
        owner = self.setting("name", str, name)
        if owner != name:
            raise OSError(
                errno.EINVAL,
                f"{directory} holds the state of {owner!r}, not {name!r}; choose another `state`",
            )
        self.incarnation = self.setting("incarnation", str, secrets.token_hex(4))
        self.save("name", name)
        self.save("incarnation", self.incarnation, durably=True)

    def _prepare(self) -> None:
        found = format_of(self._sqlite, self._path, FORMAT)
        self._sqlite.executescript(
            """
            PRAGMA locking_mode = EXCLUSIVE;
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = NORMAL;
            """
        )
        if found < FORMAT:
            table = "CREATE TABLE IF NOT EXISTS settings (key TEXT PRIMARY KEY, value BLOB)"
            self.write_all([(table, ()), (f"PRAGMA user_version = {FORMAT}", ())])

    def read(self, sql: str, *parameters: object) -> list[Any]:
        with self._translated():
            return self._sqlite.execute(sql, parameters).fetchall()

    def write(self, sql: str, *parameters: object) -> None:
        self.write_all([(sql, parameters)])

    def write_all(self, statements: Sequence[tuple[str, Sequence[object]]]) -> None:
        """All or none of them."""
        try:
            self._commit(statements)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            self._make_room()
            self._commit(statements)

    async def flush(self) -> None:
        """Have all writes so far survive a power cut. Callers that wait together share a sync."""
        written = self._sqlite.total_changes
        async with self._flushing:
            if self._flushed < written:
                written = self._sqlite.total_changes
                await asyncio.to_thread(_sync, f"{self._path}-wal")
                self._flushed = written

    def is_short_of_room(self) -> bool:
        return self._free_bytes() < LEAST_FREE_BYTES

    def _free_bytes(self) -> float:
        disk = os.fstatvfs(self._lock)
        return disk.f_bavail * disk.f_frsize if disk.f_blocks else math.inf

    def _make_room(self) -> None:
        """Give up the ballast, and keep the write-ahead log from growing into its place."""
        with contextlib.suppress(FileNotFoundError):
            self._ballast.unlink()
            log.warning("the disk that holds %s is full", self._path)
        with self._translated():
            self._sqlite.execute(f"PRAGMA wal_autocheckpoint = {FULL_DISK_LOG_PAGES}")
            self._sqlite.execute("PRAGMA wal_checkpoint(RESTART)")

    def _commit(self, statements: Sequence[tuple[str, Sequence[object]]]) -> None:
        with self._translated(), self._sqlite:
            if len(statements) > 1:
                self._sqlite.execute("BEGIN")
            for sql, parameters in statements:
                self._sqlite.execute(sql, parameters)

    def setting(self, key: str, kind: type[T], default: T) -> T:
        for (value,) in self.read("SELECT value FROM settings WHERE key = ?", key):
            if (found := unpack(value, kind, f"the setting {key!r}")) is not None:
                return found
        return default

    def save(self, key: str, value: object, durably: bool = False) -> None:
        """Store a setting; `durably`, it survives a power cut too."""
        self._sqlite.execute(f"PRAGMA synchronous = {'FULL' if durably else 'NORMAL'}")
        try:
            self.write("INSERT OR REPLACE INTO settings VALUES (?, ?)", key, pack(value))
        finally:
            self._sqlite.execute("PRAGMA synchronous = NORMAL")

    def restore_ballast(self) -> None:
        if not self._ballast.exists() and self._free_bytes() > 4 * BALLAST_BYTES:
            self._sqlite.execute("PRAGMA wal_autocheckpoint = 1000")  # SQLite's default
            with contextlib.suppress(OSError), self._ballast.open("wb") as file:
                os.posix_fallocate(file.fileno(), 0, BALLAST_BYTES)

    def close(self) -> None:
        self._sqlite.close()
        os.close(self._lock)

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise as_os_error(error, str(self._path)) from None


def format_of(sqlite: sqlite3.Connection, path: Path, newest: int) -> int:
    """0 for a new database. One that is newer than this release knows is refused."""
    found: int = sqlite.execute("PRAGMA user_version").fetchone()[0]
    if found > newest:
        raise OSError(
            errno.EINVAL, f"{path} has format {found}, from a newer uemfs; upgrade to open it"
        )
    return found


def as_os_error(error: Exception, what: str) -> OSError:
    full = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
    return OSError(errno.ENOSPC if full else errno.EIO, f"{what}: {error}")


pack = msgspec.msgpack.Encoder().encode
# Making one for a union takes longer than decoding with it.
_decoder: Callable[[Any], msgspec.msgpack.Decoder[Any]] = functools.cache(msgspec.msgpack.Decoder)


def unpack(data: object, kind: type[T], what: str) -> T | None:
    """A stored value, or None with a warning if it is damaged."""
    try:
        return _decoder(kind).decode(data)  # type: ignore[arg-type,no-any-return]
    except (msgspec.DecodeError, TypeError, ValueError) as error:
        log.warning("%s is damaged, and is passed over: %s", what, error)
        return None


def _sync(path: str) -> None:
    with open(path, "rb", buffering=0) as file:
        os.fdatasync(file)


def _lock(directory: Path) -> int:
    descriptor = os.open(directory / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise OSError(
            errno.EBUSY, f"another daemon is using {directory}; stop it, or choose another `state`"
        ) from None
    return descriptor
