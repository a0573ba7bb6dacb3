"""Telling what a file holds from its first bytes."""

import errno
import os
import re
import stat

from uemfs.vm import backing
from uemfs.vm.spec import FORMATS, Disk

_HEAD_BYTES = 0x8006
_SIGNS = (  # kind, offset, bytes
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
    for kind, offset, sign in _SIGNS:
        if head.startswith(sign, offset):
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
    for image in backing.beneath(path) if kind in ("qcow2", "vmdk") else ():
        readable(image)
    is_cdrom |= kind == "iso"
    bus = "ide" if is_cdrom else "virtio"
    return Disk(path, "raw" if kind == "iso" else kind, bus, is_cdrom, is_readonly=is_cdrom)
