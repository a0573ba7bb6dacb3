"""Which nodes can run a program."""

import errno
import os
import shutil

_ELF = b"\x7fELF"
_HEADER_BYTES = 20
# By an ELF header's machine, word size in bits and byte order: what `uname -m` may say there.
_ARCHITECTURES = {
    (3, 32, "little"): "i386,i486,i586,i686,x86_64",
    (21, 64, "big"): "ppc64",
    (21, 64, "little"): "ppc64le",
    (22, 64, "big"): "s390x",
    (40, 32, "little"): "armv6l,armv7l,armv8l",
    (62, 64, "little"): "x86_64",
    (183, 64, "little"): "aarch64",
    (243, 64, "little"): "riscv64",
    (258, 64, "little"): "loongarch64",
}


def locate(program: str) -> str:
    """The file that a shell would run."""
    path = program if "/" in program else shutil.which(program)
    if path is None or not os.path.exists(path):
        where = "file" if path else "program in PATH"
        raise OSError(errno.ENOENT, f"cannot stage {program!r}: there is no such {where}")
    return path if "/" in path else f"./{path}"


def terms_for(path: str) -> str:
    """An `arch=` term for an ELF program. Empty for a script or an unknown architecture."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            header = file.read(_HEADER_BYTES)
    except OSError:
        return ""  # staging it will say why
    if not header or len(header) < _HEADER_BYTES or not header.startswith(_ELF):
        return ""
    is_big = header[5] == 2
    machine = int.from_bytes(header[18:], "big" if is_big else "little")
    names = _ARCHITECTURES.get((machine, 32 * header[4], "big" if is_big else "little"))
    return f"arch={names}" if names else ""
