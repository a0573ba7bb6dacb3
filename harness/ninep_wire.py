"""A 9P client that sends exactly what it is told, to test a server message by message."""

import socket

from uemfs.ninep import codec

ROOT = 0


class Wire:
    def __init__(self, path, dialect=codec.NATIVE, msize=codec.MAX_MESSAGE_BYTES, aname=""):
        """With `aname` None it does not attach, and with `msize` None it says nothing at all."""
        self.dialect = dialect
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(30)
        self.socket.connect(path)
        self.framer = codec.Framer(codec.MAX_MESSAGE_BYTES)
        self.last_fid = ROOT
        if msize is not None:
            self.call(codec.TVERSION, msize, dialect.version)
            if aname is not None:
                self.call(*self.attach(aname))

    def attach(self, aname=""):
        uid = () if self.dialect is codec.PLAIN else (codec.NO_UID,)
        return codec.TATTACH, ROOT, codec.NO_FID, "ann", aname, *uid

    def send(self, tag, kind, *fields):
        self.socket.sendall(self.dialect.encode(kind, tag, fields))

    def receive(self):
        """The next kind, tag and fields, or None once the server has hung up."""
        while (frame := self.framer.pop()) is None:
            try:
                data = self.socket.recv(1 << 18)
            except ConnectionResetError:
                return None
            if not data:
                return None
            self.framer.feed(data)
        return self.dialect.decode(frame)

    def call(self, kind, *fields, expect=None):
        self.send(0, kind, *fields)
        reply_kind, tag, reply = self.receive()
        assert (reply_kind, tag) == (expect or kind + 1, 0), reply
        return reply

    def refusal(self, kind, *fields):
        """The errno of the error that it must get; in plain 9P2000, the text."""
        return self.call(kind, *fields, expect=self.dialect.error_kind)[0]

    def walk(self, path):
        self.last_fid += 1
        self.call(codec.TWALK, ROOT, self.last_fid, path.split("/") if path else [])
        return self.last_fid

    def open(self, path, flags=codec.READ_ONLY):
        fid = self.walk(path)
        self.call(codec.TOPEN if self.dialect is codec.PLAIN else codec.TLOPEN, fid, flags)
        return fid

    def sync(self):
        """Check that the server has taken up all that was sent, and has nothing to say."""
        self.call(codec.TWALK, ROOT, ROOT, [])
