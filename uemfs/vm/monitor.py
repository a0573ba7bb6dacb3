"""Watching QEMU from its start to its end. The console does not pass through here."""

import errno
import json
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from uemfs.vm.qemu import option

FAILED = 1
NOT_BOOTABLE = 126
SIGNALLED = 128

_FIRMWARE_PORT = "0x402"  # SeaBIOS's log
_MAX_LINE_BYTES = 1 << 16
_FAULTS = {  # by the state in which QEMU pauses a guest, or its reason for ending one
    "guest-panic": "the guest's kernel panicked",
    "guest-panicked": "the guest's kernel panicked",
    "internal-error": "KVM failed; try accel=tcg",
}


def print_note(note: str) -> None:
    print(f"boot: {note}", file=sys.stderr, flush=True)


def run(argv: list[str], unplugged: list[str], on_start: Callable[[], None]) -> int:
    """The job's exit status. Raises OSError, in QEMU's words, if it does not start."""
    ours, theirs = zip(*(socket.socketpair() for _ in range(3)), strict=True)
    monitor, firmware, errors = ours
    channels = (
        option("-chardev", "socket", id="monitor", fd=theirs[0].fileno()),
        option("-mon", chardev="monitor", mode="control"),
        option("-chardev", "socket", id="firmware", fd=theirs[1].fileno()),
        option("-device", "isa-debugcon", chardev="firmware", iobase=_FIRMWARE_PORT),
    )
    argv = [*argv, "-S", *(word for channel in channels for word in channel)]
    passed = [end.fileno() for end in theirs[:2]]
    with subprocess.Popen(argv, pass_fds=passed, stderr=theirs[2].fileno()) as qemu:
        for end in theirs:
            end.close()
        watch = _QemuMonitor(monitor, qemu, unplugged, on_start)
        handlers = {monitor: watch.on_monitor, firmware: watch.on_firmware, errors: watch.on_error}
        try:
            for source, line in _lines(ours):
                handlers[source](line)
        except BaseException:
            qemu.kill()
            raise
    return watch.exit_status(qemu.returncode)


@dataclass
class _QemuMonitor:
    _monitor: socket.socket
    _qemu: "subprocess.Popen[bytes]"
    _unplugged: list[str]
    _on_start: Callable[[], None]
    _has_started: bool = False
    _early_errors: list[str] = field(default_factory=list)
    _status: int = 0

    def on_monitor(self, line: bytes) -> None:
        match json.loads(line):
            case {"QMP": _}:
                self._send("qmp_capabilities")
                for card in self._unplugged:  # or the guest would wait for DHCP
                    self._send("set_link", name=card, up=False)
                self._send("cont")
            case {"event": "RESUME"} if not self._has_started:
                self._has_started = True
                self._on_start()
                for error in self._early_errors:
                    print_note(error)
            case {"event": "STOP"}:
                self._send("query-status")
            case {"return": {"status": cause}} | {"data": {"reason": cause}} if cause in _FAULTS:
                self._fail(FAILED, _FAULTS[cause])
            case {"event": "SHUTDOWN", "data": {"reason": "host-signal"}}:
                self._status = self._status or SIGNALLED + signal.SIGTERM
            case {"error": {"desc": description}}:
                raise OSError(errno.EIO, f"QEMU: {description}")

    def on_firmware(self, line: bytes) -> None:
        if line.startswith(b"No bootable device"):
            self._fail(NOT_BOOTABLE, "no disk is bootable by a BIOS; try firmware= or kernel=")

    def on_error(self, line: bytes) -> None:
        text = line.decode(errors="replace").strip()
        if not text or text.endswith("has no peer") or "terminating on signal" in text:
            return  # an unplugged card and a kill need no note
        print_note(text) if self._has_started else self._early_errors.append(text)

    def exit_status(self, code: int) -> int:
        if not self._has_started:
            silence = f"QEMU ended with status {code} before the guest started"
            raise OSError(errno.EINVAL, "; ".join(self._early_errors) or silence)
        return self._status or (code if code >= 0 else SIGNALLED - code)

    def _fail(self, status: int, cause: str) -> None:
        if not self._status:
            self._status = status
            print_note(cause)
            self._qemu.terminate()

    def _send(self, command: str, **arguments: Any) -> None:
        with suppress(ConnectionError):  # QEMU has ended, and its errors say why
            self._monitor.sendall(json.dumps({"execute": command, "arguments": arguments}).encode())


def _lines(sources: tuple[socket.socket, ...]) -> Iterator[tuple[socket.socket, bytes]]:
    """Until all have closed."""
    unfinished = dict.fromkeys(sources, b"")
    while unfinished:
        for source in select.select(list(unfinished), [], [])[0]:
            try:
                data = source.recv(_MAX_LINE_BYTES)
            except ConnectionResetError:
                data = b""
            *lines, rest = (unfinished.pop(source) + data).split(b"\n")
            if data:  # cut short, since the guest can write the firmware's log
                unfinished[source] = rest[:_MAX_LINE_BYTES]
            yield from ((source, line) for line in lines)
