"""Disk images for `boot`."""

import lzma
import shutil
import subprocess
from pathlib import Path

from harness import guest
from harness.needs import need_program, need_qemu

PROMPT = "guest# "
SPARE_SECTOR = 60_000  # of the Linux image, past its file system

_MODULES = ("virtio_pci", "virtio_blk", "virtio_net", "pvpanic_mmio")
_INIT = f"""#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t devtmpfs dev /dev; mount -t proc proc /proc; mount -t sysfs sys /sys
for module in /modules/*; do insmod $module; done
stty -echo
PS1='{PROMPT}' exec sh
"""
# Those after `quiet` save time under emulation.
KERNEL_ARGUMENTS = "console=ttyS0 quiet cryptomgr.notests no_timer_check nokaslr init_on_alloc=0"

# Prints ">" and awaits a key: p for a panic, r for a reset, any other to power off.
_BOOT_SECTOR = (
    "baf803 b03e ee"  # out 0x3f8, '>'
    "bafd03 ec a801 74f8"  # until in(0x3fd) & 1
    "baf803 ec"  # al = in(0x3f8)
    "3c70 7508 ba0505 b001 ee ebfe"  # 'p': out 0x505, 1, which is pvpanic
    "3c72 7506 b0fe e664 ebfe"  # 'r': out 0x64, 0xfe
    "ba0406 b80020 ef ebfe"  # out 0x604, 0x2000, which is ACPI's S5
)


def tiny(path):
    """A guest that boots in no time."""
    need_qemu()
    path.write_bytes(bytes.fromhex(_BOOT_SECTOR).ljust(510, b"\0") + b"\x55\xaa" + bytes(1 << 20))
    return path


def linux(directory):
    """Make `vmlinuz` and `initrd` there, and `linux.img`, which boots them to a shell."""
    kernel = guest.kernel()
    shutil.copy(kernel, directory / "vmlinuz")
    _initrd(kernel, directory)
    (directory / "syslinux.cfg").write_text(
        f"default linux\nlabel linux\nlinux vmlinuz\ninitrd initrd\nappend {KERNEL_ARGUMENTS}\n"
    )
    image = directory / "linux.img"
    image.write_bytes(bytes(32 << 20))
    for program, *arguments in (
        ("mformat", "-i", image, "-T", "57344", "-h", "16", "-s", "32", "::"),
        ("mcopy", "-i", image, "vmlinuz", "initrd", "syslinux.cfg", "::"),
        ("syslinux", "--install", image),
    ):
        subprocess.run([need_program(program), *arguments], cwd=directory, check=True)
    return image


def _initrd(kernel, directory):
    tree = directory / "tree"
    for name in "bin", "dev", "proc", "sys", "modules":
        (tree / name).mkdir(parents=True)
    shutil.copy(need_program("busybox"), tree / "bin")
    (tree / "init").write_text(_INIT)
    (tree / "init").chmod(0o755)
    query = [need_program("modprobe"), "-C", "/dev/null", "-d", kernel.parent.parent]
    query += ["-S", kernel.name.removeprefix("vmlinuz-"), "--show-depends", "-a", *_MODULES]
    steps = [line.split() for line in subprocess.check_output(query, text=True).splitlines()]
    for number, path in enumerate(dict.fromkeys(it[1] for it in steps if it[0] == "insmod"), 10):
        data = Path(path).read_bytes()
        data = lzma.decompress(data) if path.endswith(".xz") else data
        (tree / "modules" / f"{number}.ko").write_bytes(data)
    pack = "find . | cpio --quiet -o -H newc -R 0:0 > ../initrd"
    subprocess.run(pack, shell=True, cwd=tree, check=True)
