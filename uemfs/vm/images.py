"""Telling what a file holds from its first bytes, and which backing files it names."""

import errno
import os
import re
import stat
import struct
from collections.abc import Iterator

from uemfs.vm.spec import FORMATS, Disk

MAX_IMAGES = 256

_HEAD_BYTES = 0x8006
_DESCRIPTOR_BYTES = 1 << 15
_MAX_NAME_BYTES = 1023
_QCOW = struct.Struct(">4sIQI52xQ")  # magic, version, the name's offset and size, features
_HAS_DATA_FILE = 4
_VMDK_PARENT = re.compile(rb'parentFileNameHint..([^"]+)"', re.DOTALL)
_PROTOCOL = re.compile(r"[^/]*:")
_SIGNATURES = (  # kind, offset, bytes
    ("qcow2", 0, b"QFI\xfb"),
    ("vmdk", 0, b"KDMV"),
    ("vmdk", 0, b"# Disk DescriptorFile"),
    ("vhdx", 0, b"vhdxfile"),
    ("vpc", 0, b"conectix"),
    ("vdi", 0x40, b"\x7f\x10\xda\xbe"),
    ("gzip", 0, b"\x1f\x8b\x08"),
    ("xz", 0, b"\xfd7zXZ\0"),
    ("zstd", 0, b"\x28\xb5\x2f\xfd"),
    ("bzip2", 0, b"BZh"),
    ("zip", 0, b"PK\3\4"),
    ("kernel", 0x202, b"HdrS"),
    ("kernel", 0, b"\x7fELF"),
    ("iso", 0x8001, b"CD001"),
)
_BEFORE_MARKUP = b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"  # byte order marks, and half a UTF-16 letter
_DOMAIN_AFTER_TEXT = re.compile(rb"[^\1-\6]*\n\s{0,80}<domain\b")


def readable(path: str, directory: str = "") -> str:
    """The absolute path, which QEMU cannot take for an option or the address of a server."""
    if not path:
        raise ValueError("the path is empty")
    path = os.path.join(os.getcwd(), directory, path)
    mode = os.stat(path).st_mode
    if not (stat.S_ISREG(mode) or stat.S_ISBLK(mode)):
        raise OSError(errno.EINVAL, "not a file", path)
    os.close(os.open(path, os.O_RDONLY))
    return path


def kind_of(path: str) -> str:
    """One of FORMATS, `iso`, `kernel`, `xml`, or the name of a compressor."""
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    if not head:
        raise ValueError(f"{path!r} is empty")
    for kind, offset, signature in _SIGNATURES:
        if head.startswith(signature, offset):
            return kind
    is_markup = head[:256].lstrip(_BEFORE_MARKUP).startswith(b"<")
    is_markup |= bool(_DOMAIN_AFTER_TEXT.match(head.replace(b"\0", b"")))
    return "xml" if is_markup or path.lower().endswith(".xml") else "raw"


def disk_at(path: str, declared_format: str = "", is_cdrom: bool = False) -> Disk:
    kind = declared_format or kind_of(path)
    if kind in ("kernel", "xml"):
        raise ValueError(f"{path!r} is no disk image; if it is one, give its format as raw")
    if kind not in (*FORMATS, "iso"):
        raise ValueError(f"{path!r} is compressed with {kind}; unpack it first")
    for image in backing_files(path) if kind in ("qcow2", "vmdk") else ():
        readable(image)
    is_cdrom |= kind == "iso"
    bus = "ide" if is_cdrom else "virtio"
    return Disk(path, "raw" if kind == "iso" else kind, bus, is_cdrom, is_readonly=is_cdrom)


def backing_files(image: str) -> Iterator[str]:
    """Their paths, each before it is read. Raises ValueError for one that is no path.

    QEMU opens them by the names inside an image. It accepts `nbd://…` or `json:{…}` there too,
    so an image could reach a server or write a file.
    """
    images = [image]
    for path in images:
        for name in _parents(path):
            if _PROTOCOL.match(name):
                raise ValueError(f"{path!r} is backed by {name[:60]!r}, which is not a file's path")
            if len(images) == MAX_IMAGES:
                raise ValueError(f"{image!r} rests on itself, or on over {MAX_IMAGES} images")
            images.append(os.path.join(os.path.dirname(path), name))
            yield images[-1]


def _parents(path: str) -> list[str]:
    with open(path, "rb") as file:
        head = file.read(_DESCRIPTOR_BYTES).ljust(_QCOW.size, b"\0")
        magic, version, offset, size, features = _QCOW.unpack_from(head)
        if magic == b"QED\0" or (magic == b"QFI\xfb" and version > 2 and features & _HAS_DATA_FILE):
            raise ValueError(f"{path!r} is QED or has a data file; use `qemu-img convert` on it")
        names = _VMDK_PARENT.findall(head)
        if magic == b"QFI\xfb" and 0 < offset < 1 << 62 and size:
            names = [os.pread(file.fileno(), min(size, _MAX_NAME_BYTES), offset)]
    return [os.fsdecode(name.partition(b"\0")[0]) for name in names]
