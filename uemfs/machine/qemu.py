"""QEMU's command line."""

import errno
import math
import shutil
from collections import Counter
from collections.abc import Iterator

from uemfs.machine.design import Disk, Machine
from uemfs.machine.share import Share

BARE = ("-nodefaults", "-no-user-config", "-display", "none")
TRANSLATED_MIB = 32  # of the guest's code under emulation; QEMU would keep up to 1 GiB

_PROGRAMS = ("qemu-system-x86_64", "/usr/bin/qemu-system-x86_64", "/usr/libexec/qemu-kvm")
_ROOM = {"ide": 4, "sata": 6}  # drives


def find() -> str:
    for program in filter(None, map(shutil.which, _PROGRAMS)):
        return program
    raise OSError(errno.ENOENT, f"this node has no {_PROGRAMS[0]}; install QEMU there")


def option(flag: str, kind: str = "", /, **properties: object) -> tuple[str, str]:
    """Doubling a comma keeps a value from becoming further properties."""
    pairs = (f"{key}={str(value).replace(',', ',,')}" for key, value in properties.items())
    return flag, ",".join(filter(None, (kind, *pairs)))


def arguments(machine: Machine, share: Share, has_kvm: bool) -> list[str]:
    accelerator = "kvm" if has_kvm else f"tcg,tb-size={TRANSLATED_MIB}"
    groups = (
        BARE,
        ("-machine", machine.board, "-accel", accelerator, "-cpu", "max"),
        ("-smp", str(share.cpus), "-m", f"{share.guest_mib(machine)}M"),
        ("-rtc", "base=localtime" if machine.has_local_time else "base=utc"),
        ("-chardev", "stdio,id=console,signal=off", "-serial", "chardev:console"),
        ("-device", "pvpanic"),
        () if machine.reboots else ("-no-reboot",),
        ("-bios", machine.firmware) if machine.firmware else (),
        ("-kernel", machine.kernel) if machine.kernel else (),
        ("-append", machine.append or "console=ttyS0") if machine.kernel else (),
        ("-initrd", machine.initrd) if machine.initrd else (),
        *_storage(machine),
        *_network(machine, machine.mac or share.facts["mac"]),
    )
    return [word for group in groups for word in group]


def _storage(machine: Machine) -> Iterator[tuple[str, str]]:
    def lateness(number: int) -> tuple[float, bool]:
        disk = machine.disks[number]
        return disk.boot_order or math.inf, disk.is_cdrom != machine.boots_cdrom_first

    taken, booting = Counter[str](), sorted(range(len(machine.disks)), key=lateness)
    for number, disk in enumerate(machine.disks):
        bus = "sata" if disk.bus == "ide" and machine.board == "q35" else disk.bus
        if taken[bus] == _ROOM.get(bus):
            raise ValueError(f"the {bus} bus takes {_ROOM[bus]} drives; put the rest on virtio")
        if not taken[bus] and bus in ("sata", "scsi"):
            yield option("-device", "ahci" if bus == "sata" else "virtio-scsi-pci", id=bus)
        yield _drive(disk, f"disk{number}")
        order = 1 + booting.index(number)  # 0 is a kernel's
        device = _device(bus, taken[bus], "cd" if disk.is_cdrom else "hd")
        yield option("-device", device, drive=f"disk{number}", bootindex=order)
        taken[bus] += 1


def _drive(disk: Disk, name: str) -> tuple[str, str]:
    """QEMU unlinks a snapshot's file as soon as it has made it, so no ending can leave it behind.

    Errors go to the guest: by default a full disk would pause it for ever.
    """
    access = "readonly=on" if disk.is_readonly else "snapshot=on,werror=report"
    return option("-drive", f"if=none,{access}", id=name, format=disk.format, file=disk.path)


def _device(bus: str, place: int, medium: str) -> str:
    return {
        "virtio": "virtio-blk-pci",
        "ide": f"ide-{medium},bus=ide.{place // 2},unit={place % 2}",
        "sata": f"ide-{medium},bus=sata.{place}",
        "scsi": f"scsi-{medium},bus=scsi.0",
    }[bus]


def _network(machine: Machine, mac: str) -> Iterator[tuple[str, str]]:
    """With no network there is still a card, so that a guest can tell which member it is."""
    kind, _, bridge = machine.net.partition(":")
    if kind == "user":
        forwards = (f",hostfwd=tcp:127.0.0.1:{outer}-:{inner}" for outer, inner in machine.forwards)
        yield option("-netdev", "user" + "".join(forwards), id="net")
    elif kind == "bridge":
        yield option("-netdev", "bridge", id="net", br=bridge)
    card = "virtio-net-pci" if machine.card == "virtio" else machine.card
    cable = {} if kind == "none" else {"netdev": "net"}
    yield option("-device", card, id="card", mac=mac, romfile="", **cable)
