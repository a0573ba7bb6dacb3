"""The backing files of an image, which QEMU opens by the names that it finds inside.

QEMU accepts `nbd://…` or `json:{…}` there too, so an image could reach a server or write a file.
"""

import os
import re
import struct
from collections.abc import Iterator

MAX_IMAGES = 256

_HEAD_BYTES = 1 << 15
_MAX_NAME_BYTES = 1023
_QCOW = struct.Struct(">4sIQI52xQ")  # magic, version, the name's offset and size, features
_HAS_DATA_FILE = 4
_VMDK_PARENT = re.compile(rb'parentFileNameHint..([^"]+)"', re.DOTALL)
_PROTOCOL = re.compile(r"[^/]*:")


def beneath(image: str) -> Iterator[str]:
    """Their paths, each before it is read. Raises ValueError for one that is no path."""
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
        head = file.read(_HEAD_BYTES).ljust(_QCOW.size, b"\0")
        magic, version, offset, size, features = _QCOW.unpack_from(head)
        if magic == b"QED\0" or (magic == b"QFI\xfb" and version > 2 and features & _HAS_DATA_FILE):
            raise ValueError(f"{path!r} is QED or has a data file; use `qemu-img convert` on it")
        names = _VMDK_PARENT.findall(head)
        if magic == b"QFI\xfb" and 0 < offset < 1 << 62 and size:
            names = [os.pread(file.fileno(), min(size, _MAX_NAME_BYTES), offset)]
    return [os.fsdecode(name.partition(b"\0")[0]) for name in names]
