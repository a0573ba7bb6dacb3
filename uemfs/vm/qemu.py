"""QEMU's command line."""

import errno
import math
import shutil
from collections import Counter
from collections.abc import Iterator

from uemfs.vm.resources import VmResources
from uemfs.vm.spec import Disk, VmSpec

BARE = ("-nodefaults", "-no-user-config", "-display", "none")
TRANSLATED_MIB = 32  # of the guest's code under emulation; QEMU would keep up to 1 GiB

_PROGRAMS = ("qemu-system-x86_64", "/usr/bin/qemu-system-x86_64", "/usr/libexec/qemu-kvm")
_ROOM = {"ide": 4, "sata": 6}  # drives
_CONTROLLERS = {"sata": "ahci", "scsi": "virtio-scsi-pci", "usb": "qemu-xhci"}


def find() -> str:
    for program in filter(None, map(shutil.which, _PROGRAMS)):
        return program
    raise OSError(errno.ENOENT, f"this node has no {_PROGRAMS[0]}; install QEMU there")


def option(flag: str, kind: str = "", /, **properties: object) -> tuple[str, str]:
    """Doubling a comma keeps a value from becoming further properties."""
    pairs = (f"{key}={str(value).replace(',', ',,')}" for key, value in properties.items())
    return flag, ",".join(filter(None, (kind, *pairs)))


def accelerator(has_kvm: bool) -> tuple[str, str]:
    return "-accel", "kvm" if has_kvm else f"tcg,tb-size={TRANSLATED_MIB}"


def arguments(machine: VmSpec, resources: VmResources, has_kvm: bool) -> list[str]:
    features = {name: "on" if it else "off" for name, it in machine.cpu.features.items()}
    topology = machine.cpu.topology if resources.fits_topology(machine) else {}
    groups = (
        BARE,
        ("-machine", machine.board + ",smm=on" * machine.has_smm, *accelerator(has_kvm)),
        option("-cpu", machine.cpu.model, **features | {"check": "off"}),  # the user has been told
        option("-smp", str(resources.cpus), **topology),
        ("-m", f"{resources.guest_mib(machine)}M"),
        ("-rtc", "base=localtime" if machine.has_local_time else "base=utc"),
        ("-chardev", "stdio,id=console,signal=off", "-serial", "chardev:console"),
        ("-device", "pvpanic"),
        ("-device", "VGA,vgamem_mb=4") if machine.has_video else (),  # some boot loaders need one
        ("-device", "virtio-rng-pci") if machine.has_rng else (),
        *(option("-smbios", **entry) for entry in machine.smbios),
        *(option("-fw_cfg", **entry) for entry in machine.fw_cfg),
        *(_drive(it, f"flash{unit}", "pflash") for unit, it in enumerate(machine.flash)),
        ("-global", "driver=cfi.pflash01,property=secure,value=on") if machine.has_smm else (),
        () if machine.reboots else ("-no-reboot",),
        ("-bios", machine.firmware) if machine.firmware else (),
        ("-kernel", machine.kernel) if machine.kernel else (),
        ("-append", machine.append or "console=ttyS0") if machine.kernel else (),
        ("-initrd", machine.initrd) if machine.initrd else (),
        *_storage(machine),
        *_network(machine, resources.facts["mac"]),
    )
    return [word for group in groups for word in group]


def _boot_indexes(machine: VmSpec) -> dict[str, int]:
    """By the name of a drive or card. Index 0 is a kernel's."""
    kinds = [*machine.boot_kinds, "hd", "cdrom"]
    places = {
        f"disk{number}": (it.boot_order or math.inf, kinds.index("cdrom" if it.is_cdrom else "hd"))
        for number, it in enumerate(machine.disks)
    }
    for number, card in enumerate(machine.cards):
        if card.boot_order:
            places[f"card{number}"] = card.boot_order, 0
        elif number == 0 and "network" in kinds:
            places["card0"] = math.inf, kinds.index("network")
    return {name: index for index, name in enumerate(sorted(places, key=places.__getitem__), 1)}


def _storage(machine: VmSpec) -> Iterator[tuple[str, str]]:
    taken, indexes = Counter[str](), _boot_indexes(machine)
    for number, disk in enumerate(machine.disks):
        bus = "sata" if disk.bus == "ide" and machine.board == "q35" else disk.bus
        if taken[bus] == _ROOM.get(bus):
            raise ValueError(f"the {bus} bus takes {_ROOM[bus]} drives; put the rest on virtio")
        if not taken[bus] and bus in _CONTROLLERS:
            yield option("-device", _CONTROLLERS[bus], id=bus)
        yield _drive(disk, f"disk{number}")
        order = indexes[f"disk{number}"]
        device = _device(bus, taken[bus], "cd" if disk.is_cdrom else "hd")
        serial = {"serial": disk.serial} if disk.serial else {}
        yield option("-device", device, drive=f"disk{number}", bootindex=order, **serial)
        taken[bus] += 1


def _drive(disk: Disk, name: str, interface: str = "none") -> tuple[str, str]:
    """QEMU unlinks a snapshot's file as soon as it has made it, so no ending can leave it behind.

    Errors go to the guest: by default a full disk would pause it for ever.
    """
    access = "readonly=on" if disk.is_readonly else "snapshot=on"
    access += ",werror=report" * (interface == "none" and not disk.is_readonly)
    return option("-drive", f"if={interface},{access}", id=name, format=disk.format, file=disk.path)


def _device(bus: str, place: int, medium: str) -> str:
    return {
        "virtio": "virtio-blk-pci",
        "ide": f"ide-{medium},bus=ide.{place // 2},unit={place % 2}",
        "sata": f"ide-{medium},bus=sata.{place}",
        "scsi": f"scsi-{medium},bus=scsi.0",
        "usb": "usb-storage,bus=usb.0",
    }[bus]


def _network(machine: VmSpec, mac: str) -> Iterator[tuple[str, str]]:
    """With no network there is still a card, so that a guest can tell which member it is."""
    forwards = "".join(f",hostfwd=tcp:127.0.0.1:{out}-:{inner}" for out, inner in machine.forwards)
    indexes = _boot_indexes(machine)
    for number, card in enumerate(machine.cards):
        kind, _, bridge = card.net.partition(":")
        cable = {} if kind == "none" else {"netdev": f"net{number}"}
        if kind == "user":
            subnet = 2 + sum(it.net == "user" for it in machine.cards[:number])
            yield option("-netdev", f"user{forwards}", id=f"net{number}", net=f"10.0.{subnet}.0/24")
            forwards = ""
        elif kind == "bridge":
            yield option("-netdev", "bridge", id=f"net{number}", br=bridge)
        model = "virtio-net-pci" if card.model == "virtio" else card.model
        address = card.mac or f"{int(mac[:2], 16) ^ number << 2:02x}{mac[2:]}"
        name = f"card{number}"
        booting = {"bootindex": str(indexes[name])} if name in indexes else {"romfile": ""}
        yield option("-device", model, id=name, mac=address, **booting, **cable)


def unplugged(machine: VmSpec) -> list[str]:
    return [f"card{number}" for number, card in enumerate(machine.cards) if card.net == "none"]
