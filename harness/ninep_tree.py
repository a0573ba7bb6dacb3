"""A small tree in memory, served by the real 9P server on a thread of its own."""

import asyncio
import errno
import stat
import threading

import uvloop

from uemfs.ninep import files
from uemfs.ninep.server import Server

BULK = bytes(range(251)) * 12_000  # about 3 MB, with a period that no message size shares


class Directory(files.File):
    mode = files.DIRECTORY

    def __init__(self, **children):
        self.children = children

    async def walk(self, name):
        if name not in self.children:
            raise OSError(errno.ENOENT, f"there is no {name!r} here")
        return self.children[name]

    async def entries(self):
        return [files.Entry(name, child.mode) for name, child in self.children.items()]


class Endless(Directory):
    async def walk(self, name):
        return self


class Memory(files.File):
    """Records all that happens to it. An action named in `gates` waits until its gate opens.

    One named in `stubborn` takes effect even when cancelled, and one in `faults` raises.
    """

    waits_for = "the test"

    def __init__(self, content=b"", mode=files.READ_WRITE):
        self.content, self.mode = content, mode
        self.gates, self.faults, self.stubborn = {}, {}, set()
        self.opens, self.writes, self.closes, self.cancelled = [], [], [], []
        self.waiting = self.reads = 0

    def hold(self, action):
        self.gates[action] = asyncio.Event()

    async def pass_gate(self, action):
        if action in self.gates:
            self.waiting += 1
            try:
                await self.gates[action].wait()
            except asyncio.CancelledError:
                self.cancelled.append(action)
                if action not in self.stubborn:
                    raise
            finally:
                self.waiting -= 1
        if action in self.faults:
            raise self.faults[action]

    async def size(self):
        return len(self.content)

    async def walk(self, name):
        await self.pass_gate("walk")
        return Memory(name.encode())

    async def open(self, access):
        await self.pass_gate("open")
        self.opens.append(access)
        return MemoryHandle(self)


class MemoryHandle(files.Handle):
    def __init__(self, file):
        self.file = file

    async def read(self, offset, count):
        await self.file.pass_gate("read")
        self.file.reads += 1
        return self.file.content[offset : offset + count]

    async def write(self, data):
        await self.file.pass_gate("write")
        self.file.writes.append(data)

    async def close(self, orderly):
        await self.file.pass_gate("close")
        self.file.closes.append(orderly)


class Stream(files.File, files.Handle):
    """Gives its first line, and then blocks until something is written to it."""

    mode = files.READ_WRITE

    def __init__(self):
        self.content, self.ended = b"first\n", asyncio.Event()

    async def open(self, access):
        return self

    async def read(self, offset, count):
        if offset >= len(self.content):
            await self.ended.wait()
        return self.content[offset : offset + count]

    async def write(self, data):
        self.content += data
        self.ended.set()


class Served:
    """The tree and its server. It is also the server's `Client` and `Mount`, and takes notes."""

    user, ids = "root", (0, 0)

    def __init__(self, path, loop=None):
        self.path = str(path)
        self.file = Memory(b"content\n")
        self.bulk = Memory(BULK)
        self.slow = Memory(mode=stat.S_IFDIR | 0o555)
        self.root = Directory(
            hello=Memory(b"hello, world\n", files.READABLE),
            ctl=Memory(mode=files.WRITABLE),
            file=self.file,
            bulk=self.bulk,
            slow=self.slow,
            stream=Stream(),
            a=Directory(b=Directory(c=Memory(b"deep\n"))),
            many=Directory(**dict.fromkeys((f"entry{i}" for i in range(10_000)), self.file)),
            endless=Endless(),
        )
        self.attaches, self.failures, self.complaints = [], [], []
        self.disconnections = 0
        self.refusal = None
        self.server = Server(self.accept)
        self.loop = loop or uvloop.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever)
        self.thread.start()
        self.listeners = [self.run(self.loop.create_unix_server(self.server.protocol, self.path))]

    def listen_tls(self, context):
        listener = self.run(
            self.loop.create_server(self.server.protocol, "127.0.0.1", 0, ssl=context)
        )
        self.listeners.append(listener)
        return listener.sockets[0].getsockname()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(30)

    def call(self, function, *arguments):
        async def on_loop():
            return function(*arguments)

        return self.run(on_loop())

    def release(self, file, action):
        self.call(lambda: file.gates.pop(action).set())

    def stop(self):
        for listener in self.listeners:
            self.call(listener.close)
        self.run(self.server.close())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        left = asyncio.all_tasks(self.loop)
        self.loop.close()
        assert not left

    def accept(self, transport):
        if self.refusal:
            raise self.refusal
        self.transport = transport
        return self

    async def attach(self, request):
        self.attaches.append(request)
        return self

    def failed(self, action, path, error):
        self.failures.append((action, "/".join(path), error.errno))

    def malformed(self, error):
        self.complaints.append(error.strerror)

    def disconnected(self):
        self.disconnections += 1
