"""Connecting to shepherds, new or of an earlier daemon, each through a socket in one directory."""

import asyncio
import math
import os
import socket
import time
from contextlib import suppress

from uemfs.node.running import exits
from uemfs.node.running.files import MemberFiles
from uemfs.node.running.process import Process
from uemfs.node.running.zygote import Zygote
from uemfs.node.shepherd.record import ExitRecord
from uemfs.node.shepherd.system import O_PATH

OVERDUE_S = 10.0  # past the grace time, until a silent shepherd is killed with its member


class Shepherds:
    def __init__(self, directory: str, python: str) -> None:
        self._sockets = os.open(directory, O_PATH)
        self._zygote = Zygote(python)

    async def close(self) -> None:
        await self._zygote.close()
        os.close(self._sockets)

    async def spawn(self, files: MemberFiles) -> socket.socket:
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


async def await_exit(
    process: Process, connection: socket.socket, opening: bytes = b""
) -> ExitRecord | None:
    """Wait for a shepherd to report its member's exit. None if it went without doing so.

    The shepherd runs as the job's user, who could stop it. So after a kill or the time limit, it
    gets only the grace time and `OVERDUE_S`.
    """
    channel, record, loop = process.channel, process.record, asyncio.get_running_loop()
    assert channel
    allowance_s = record.kill_grace_s + OVERDUE_S
    left_s = 0 if channel.killed else max(record.deadline - time.monotonic(), 0)

    def hurry() -> None:
        if not timeout.expired():
            timeout.reschedule(min(loop.time() + allowance_s, timeout.when() or math.inf))

    try:
        async with asyncio.timeout(left_s + allowance_s) as timeout:
            process.abort = hurry
            packed = await channel.run(connection, opening)
    except TimeoutError:
        return exits.overdue(process.files, channel.killed)
    finally:
        process.abort = None
    return ExitRecord.unpack(packed) if packed else None
