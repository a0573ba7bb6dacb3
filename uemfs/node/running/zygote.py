"""Starting the zygote, the process that forks shepherds, and handing members to it."""

import asyncio
import os
import resource
import socket
import subprocess
from pathlib import Path

# Read on import, before the daemon raises its own.
_JOB_OPEN_FILES = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
_PACKAGE_PARENT = str(Path(__file__).parents[3])
_MAIN = (
    "import sys; sys.path.append(sys.argv[1]); "
    "import uemfs.node.shepherd.zygote as uemfs_shepherd; uemfs_shepherd.main(int(sys.argv[2]))"
)
# Each spares every shepherd some page faults. Jobs inherit nothing of this environment.
_TUNING = {"LD_BIND_NOW": "1", "MALLOC_ARENA_MAX": "1"}
_EXIT_WAIT_S = 2.0


class Zygote:
    def __init__(self, python: str) -> None:
        """Shepherds start their helpers with `python` too."""
        self._python = python
        self._sending = asyncio.Lock()
        self._start()

    def _start(self) -> None:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        python = [self._python, "-I", "-S", "-X", "utf8"]
        with theirs:
            self._process = subprocess.Popen(
                [*python, "-c", _MAIN, _PACKAGE_PARENT, str(_JOB_OPEN_FILES)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                env=os.environ | _TUNING,
                start_new_session=True,
            )
        ours.setblocking(False)
        self._socket = ours

    async def hand_over(self, listener: socket.socket) -> None:
        """Have a shepherd accept on `listener`. A zygote that has died is replaced."""
        async with self._sending:
            try:
                await self._send(listener)
            except ConnectionError:
                await self.close()
                self._start()
                await self._send(listener)

    async def close(self) -> None:
        self._socket.close()
        await asyncio.to_thread(self._reap)

    def _reap(self) -> None:
        try:
            self._process.wait(_EXIT_WAIT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    async def _send(self, listener: socket.socket) -> None:
        while True:
            try:
                socket.send_fds(self._socket, [b"."], [listener.fileno()])
                return
            except BlockingIOError:
                loop, room = asyncio.get_running_loop(), asyncio.Event()
                descriptor = self._socket.fileno()
                loop.add_writer(descriptor, room.set)
                try:
                    await room.wait()
                finally:
                    loop.remove_writer(descriptor)
