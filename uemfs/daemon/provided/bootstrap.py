"""`uem node --provided`: a daemon that a join bundle configures. It leaves nothing behind."""

import errno
import fcntl
import logging
import math
import os
import pkgutil
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import msgspec
import psutil

from uemfs.config.table import BadSetting
from uemfs.daemon import config
from uemfs.daemon.local import processes
from uemfs.daemon.local.directory import directory_mode
from uemfs.daemon.local.foreground import guarded
from uemfs.peer.messages.provided import BUNDLE_FORMAT, JoinBundle
from uemfs.peer.network import nearest_first

if TYPE_CHECKING:
    from uemfs.registry.providers.interface import Granted

PREFIX = "uemfs-node-"
MAX_BUNDLE_BYTES = 16 << 20
DISMISSAL_S = 25.0

_MAX_SCRATCH_BYTES = 70  # leaves room in a socket's path
_NODE_FILE = "lodging.json"  # as release 0.1.0 named it
_JOINED = b"\0"


class _BundleHeader(msgspec.Struct):
    format: int


class _NodeFile(msgspec.Struct):
    """What `dismiss` needs to know, in the daemon's directory."""

    format: int
    pid: int
    registry: str
    table: dict[str, Any]


def read_bundle(source: BinaryIO) -> JoinBundle:
    data = b"" if source.isatty() else source.readline(MAX_BUNDLE_BYTES)
    try:
        if (found := msgspec.json.decode(data, type=_BundleHeader).format) != BUNDLE_FORMAT:
            fault = f"its join bundle has format {found}; use the registry's version of uemfs here"
            raise OSError(errno.EPROTO, fault)
        return msgspec.json.decode(data, type=JoinBundle)
    except msgspec.DecodeError:
        raise OSError(
            errno.EINVAL, "standard input holds no join bundle; a provider's `start` gets one there"
        ) from None


def run(bundle: JoinBundle, detach: bool) -> int:
    """With `detach`, print its directory and return once it has joined."""
    from uemfs.registry.providers.interface import Granted

    granted = pkgutil.resolve_name(bundle.provider).granted() if bundle.provider else Granted()
    time_s = bundle.time_s if granted.time_s is None else granted.time_s
    ends = time.monotonic() + (math.inf if time_s is None else time_s)
    on_join = _detach() if detach else lambda directory: None
    directory = _make_directory(bundle.scratch)
    try:
        name, certificate = bundle.passports[granted.rank]
        _write(directory / "certificate.pem", certificate.encode())
        table = _table(bundle, granted, ends) | {"name": name}
        node_file = _NodeFile(BUNDLE_FORMAT, os.getpid(), bundle.registry, table)
        _write(directory / _NODE_FILE, msgspec.json.encode(node_file))
        with guarded("node", "--dismiss", directory):
            return _serve(
                directory, node_file, ends, granted.on_sigterm, lambda: on_join(directory)
            )
    finally:
        _remove(directory)


def dismiss(directory: Path) -> int:
    """End the daemon there. If it has died, start another just to end its jobs."""
    with ExitStack() as stack:
        try:
            # NFS locks only what is open for writing.
            file = stack.enter_context(open(directory / _NODE_FILE, "r+b"))
            if os.fstat(file.fileno()).st_uid != os.geteuid():  # its name has been taken since
                raise FileNotFoundError
            node_file = msgspec.json.decode(file.read(), type=_NodeFile)
        except (OSError, msgspec.DecodeError):
            if directory.name.startswith(PREFIX):
                return 0  # it has gone already
            raise OSError(errno.EINVAL, f"{directory} is not what --detach printed") from None
        _end_daemon(node_file.pid, directory)
        fcntl.flock(file, fcntl.LOCK_EX)  # its guard may be at work too
        if (directory / "certificate.pem").exists():
            stack.callback(_remove, directory.absolute(), file)
            _serve(directory, node_file, math.inf, "", lambda: None, is_over=True)
    return 0


def _remove(directory: Path, lock: BinaryIO | None = None) -> None:
    """NFS keeps a file that is open under another name, and so its directory too."""
    logging.shutdown()
    shutil.rmtree(directory, ignore_errors=True)
    if lock:
        lock.close()
        shutil.rmtree(directory, ignore_errors=True)


def _end_daemon(pid: int, directory: Path) -> None:
    with suppress(psutil.Error, FileNotFoundError):
        daemon = psutil.Process(pid)
        if os.path.samefile(daemon.cwd(), directory):
            processes.end([daemon], DISMISSAL_S)


def _serve(
    directory: Path,
    node_file: _NodeFile,
    ends: float,
    on_sigterm: str,
    on_join: Callable[[], None],
    is_over: bool = False,
) -> int:
    from uemfs.daemon.provided.lifecycle import ProvidedConfig
    from uemfs.daemon.server import serve

    directory = directory.absolute()
    os.chdir(directory)
    try:
        settings = config.from_table(node_file.table, directory / _NODE_FILE, "node")
    except BadSetting as error:
        raise OSError(errno.EINVAL, str(error)) from None
    log = directory / "log"
    log.touch(0o600)
    logging.basicConfig(filename=log, format="%(asctime)s %(levelname)s %(message)s")
    return serve(
        settings, ProvidedConfig(node_file.registry, ends, on_sigterm, log, on_join, is_over)
    )


def _table(bundle: JoinBundle, granted: "Granted", ends: float) -> dict[str, Any]:
    table: dict[str, Any] = bundle.table | dict(granted.sizes)
    table["tags"] = table["tags"] | dict(granted.tags)
    if ends < math.inf:
        table["tags"]["ends"] = round(ends - time.monotonic() + time.time())
    return table | {
        "state": "state",
        "socket": "socket",
        "certificate": "certificate.pem",
        "parent": list(nearest_first(bundle.addresses)),
        "listen": f"{_listening_host(bundle.addresses[0])}:0",
        "zeroconf": False,
    }


def _listening_host(registry: str) -> str:
    """No more open than the registry is."""
    host = registry.rpartition(":")[0]
    with suppress(ValueError):
        if ip_address(host.strip("[]")).is_loopback:
            return host
    return "[::]" if ":" in host else "127.0.0.1" if host == "localhost" else "0.0.0.0"


def _make_directory(scratch: str) -> Path:
    base = os.path.expanduser(os.path.expandvars(scratch)) or tempfile.gettempdir()
    if not scratch and len(os.fsencode(base)) > _MAX_SCRATCH_BYTES:
        base = "/tmp"
    try:
        directory = Path(tempfile.mkdtemp(prefix=PREFIX, dir=base)).absolute()
    except OSError as error:
        fault = f"cannot make a directory in {base}: {error.strerror}; set the provider's `scratch`"
        raise OSError(error.errno, fault) from None
    directory.chmod(directory_mode())
    return directory


def _write(path: Path, data: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(data)


def _detach() -> Callable[[Path], None]:
    """Only the child returns. The parent passes on what that says, until it joins or fails."""
    reading, writing = os.pipe()
    if child := os.fork():
        os.close(writing)
        with open(reading, "rb") as lines:
            for line in lines:
                if line.startswith(_JOINED):
                    os.write(1, line.removeprefix(_JOINED))
                    os._exit(0)
                os.write(2, line)
        os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) & 255 or 1)
    os.setsid()
    null = os.open(os.devnull, os.O_RDWR)
    for source, stream in (null, 0), (null, 1), (writing, 2):  # ssh waits for all who hold its own
        os.dup2(source, stream)
    for descriptor in null, reading, writing:
        os.close(descriptor)

    def on_join(directory: Path) -> None:
        with suppress(OSError):
            os.write(2, _JOINED + os.fsencode(directory) + b"\n")
        os.dup2(1, 2)

    return on_join
