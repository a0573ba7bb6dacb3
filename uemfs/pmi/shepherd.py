"""PMI-1, by which the ranks of an MPICH program find each other.

The shepherd answers what concerns its own rank. It passes barriers and other ranks' keys on to the
daemon, and asks again if the daemon restarts.
"""

import _socket
import select

from uemfs.node.shepherd import wire
from uemfs.node.shepherd.extension import Extension

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_KEY_BYTES, MAX_VALUE_BYTES = 64, 1024
MAX_KEYS = 1024  # between two barriers
_MAX_LINE_BYTES = 4096
_MAPPING = b"PMI_process_mapping"


class PmiServer(Extension):
    def open(self, theirs: dict[int, int]) -> None:
        assert self.order.mpi
        number, name, size, self._mapping, app = self.order.mpi
        ours, program = _socket.socketpair()
        self._socket: _socket.socket | None = ours
        theirs[number] = program.detach()
        self._facts = {
            b"get_maxes": f"maxes kvsname_max=256 keylen_max={MAX_KEY_BYTES}"
            f" vallen_max={MAX_VALUE_BYTES}",
            b"get_appnum": f"appnum appnum={app}",
            b"get_my_kvsname": f"my_kvsname kvsname={name}",
            b"get_universe_size": f"universe_size size={size}",
        }
        self._received = b""
        self._keys: dict[bytes, bytes] = {}
        self._barriers = 0
        self._question: dict[bytes, bytes] | bytes | None = None
        self._asked_of: object = None
        self._is_in_use = False

    def watch(self, poll: "select.poll") -> None:
        if self._socket and self._question is None:
            poll.register(self._socket, select.POLLIN)

    def on_turn(self, ready: dict[int, int]) -> None:
        if self._socket and self._socket.fileno() in ready:
            self._receive(self._socket)
        while self._question is None and b"\n" in self._received:
            line, _, self._received = self._received.partition(b"\n")
            self._serve(line)
        if self._question is not None and self._asked_of is not self.link.connection:
            self._asked_of = self.link.connection
            self.link.send(wire.encode(wire.ASK, self._barriers, self._question))

    def handle(self, kind: int | str, *words: "Any") -> None:
        if kind != wire.ANSWER or self._question is None:
            return
        if isinstance(self._question, dict):
            self._barriers, self._keys = self._barriers + 1, {}
            self._reply(b"barrier_out")
        else:
            self._give(words[0])
        self._question = self._asked_of = None

    def fault_at_exit(self) -> str:
        return "it exited without calling MPI_Finalize" if self._is_in_use else ""

    def _receive(self, socket: _socket.socket) -> None:
        try:
            data = socket.recv(_MAX_LINE_BYTES)
        except ConnectionError:
            data = b""
        self._received += data
        if not data:
            self._hang_up()
        elif len(self._received) > _MAX_LINE_BYTES and b"\n" not in self._received:
            self._refuse("a line that is too long")

    def _serve(self, line: bytes) -> None:
        head, _, value = line.partition(b" value=")  # the last field, and the only one with blanks
        fields = dict(word.partition(b"=")[::2] for word in head.split())
        command, key = fields.get(b"cmd", b""), fields.get(b"key", b"")
        if command in self._facts:
            self._reply(self._facts[command].encode() + b" rc=0")
        elif command == b"init":
            self._is_in_use = True
            code = 0 if fields.get(b"pmi_version") == b"1" else -1
            self._reply(b"response_to_init pmi_version=1 pmi_subversion=1 rc=%d" % code)
        elif command == b"put" and len(self._keys) < MAX_KEYS:
            self._keys[key] = value
            self._reply(b"put_result rc=0 msg=success")
        elif command == b"get" and key == _MAPPING:
            self._give(self._mapping.encode())
        elif command == b"get" and key in self._keys:
            self._give(self._keys[key])
        elif command in (b"get", b"barrier_in"):
            self._question = key if command == b"get" else self._keys
        elif command == b"finalize":
            self._is_in_use = False
            self._reply(b"finalize_ack rc=0")
        elif command == b"abort":
            code_text = fields.get(b"exitcode", b"").removeprefix(b"+")
            code = int(code_text) if code_text.removeprefix(b"-").isdigit() else 1
            self.fail(code % 256 or 1, f"it called MPI_Abort with code {code}")
        else:
            self._refuse(repr(head[:60].decode(errors="replace")))

    def _give(self, value: bytes | None) -> None:
        if value is None:
            self._reply(b"get_result rc=-1 msg=key_not_found value=unknown")
        else:
            self._reply(b"get_result rc=0 msg=success value=" + value)

    def _reply(self, text: bytes) -> None:
        try:
            if self._socket:
                self._socket.send(b"cmd=%s\n" % text, _socket.MSG_DONTWAIT | _socket.MSG_NOSIGNAL)
        except OSError:  # it has gone, or asks on without reading
            self._hang_up()

    def _refuse(self, what: str) -> None:
        self.fail(None, f"it sent PMI a request that is not served, such as a spawn: {what}")
        self._received = b""
        self._hang_up()

    def _hang_up(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None
