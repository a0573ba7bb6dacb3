"""Reaching shepherds, new or of an earlier daemon, each through a socket in one directory."""

import asyncio
import math
import os
import socket
import time
from contextlib import suppress

from uemfs.node.running import endings
from uemfs.node.running.files import MemberFiles, MemberRecord
from uemfs.node.running.process import Process
from uemfs.node.running.zygote import Zygote
from uemfs.node.shepherd.record import Ending, unpack_ending
from uemfs.node.shepherd.system import O_PATH

OVERDUE_S = 10.0  # past the grace time, until a silent shepherd is killed with its member


class Shepherds:
    def __init__(self, directory: str, python: str) -> None:
        self._sockets = os.open(directory, O_PATH)
        self._zygote = Zygote(python)
        self._zygote.start()

    async def close(self) -> None:
        await self._zygote.close()
        os.close(self._sockets)

    async def summon(self, files: MemberFiles) -> socket.socket:
        """Return a connection to a new shepherd.

        From here on its socket takes connections exactly as long as the shepherd lives or is
        on its way, so a daemon that comes later needs no process id to know.
        """
        self.remove_socket(files)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self._path(files))
            listener.listen()
            connection = self.connect(files)
            try:
                await self._zygote.hand_over(listener)
            except BaseException:
                connection.close()
                raise
        return connection

    def connect(self, files: MemberFiles) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            connection.connect(self._path(files))
        except OSError:
            connection.close()
            raise
        return connection

    def has_socket(self, files: MemberFiles) -> bool:
        """It stays until all of the member is cleared up."""
        return os.access(self._path(files), os.F_OK)

    def remove_socket(self, files: MemberFiles) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._path(files))

    def _path(self, files: MemberFiles) -> str:
        """It is short however deep the directory lies."""
        return f"/proc/self/fd/{self._sockets}/{files.socket_name}"


async def heed(
    process: Process,
    files: MemberFiles,
    record: MemberRecord,
    connection: socket.socket,
    opening: bytes = b"",
) -> Ending | None:
    """Wait for a shepherd's last word; None if it went without one.

    It runs as the job's user, who could stop it, so it gets only so long to end its member.
    """
    channel, loop = process.channel, asyncio.get_running_loop()
    assert channel
    allowance_s = record.kill_grace_s + OVERDUE_S
    left_s = 0 if channel.killed else max(record.deadline - time.monotonic(), 0)

    def hurry() -> None:
        if not patience.expired():
            patience.reschedule(min(loop.time() + allowance_s, patience.when() or math.inf))

    try:
        async with asyncio.timeout(left_s + allowance_s) as patience:
            process.abort = hurry
            packed = await channel.converse(connection, opening)
    except TimeoutError:
        return endings.overdue(files, channel.killed)
    finally:
        process.abort = None
    return unpack_ending(packed) if packed else None
