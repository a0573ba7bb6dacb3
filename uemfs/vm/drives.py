"""The <disk> elements of a domain file."""

import os

from uemfs.vm import images
from uemfs.vm.spec import VmSpec, parse_count
from uemfs.vm.xml_tree import Element

_BUS_OF_PREFIX = {"vd": "virtio", "hd": "ide", "sd": "scsi"}


def has_medium(drive: Element) -> bool:
    return bool(drive.value("source", "file")) and drive.value("target", "tray") != "open"


def in_order(disks: list[Element]) -> list[Element]:
    """As libvirt does: buses in the order of the file, and on each vda before vdb."""
    buses = list(dict.fromkeys(map(_bus, disks)))

    def place(disk: Element) -> tuple[int, int, str]:
        name = disk.value("target", "dev")
        return buses.index(_bus(disk)), len(name), name

    return sorted(disks, key=place)


def _bus(disk: Element) -> str:
    implied = _BUS_OF_PREFIX.get(disk.value("target", "dev")[:2], "")
    return disk.value("target", "bus").lower() or implied


def add(machine: VmSpec, element: Element, directory: str) -> None:
    device, source = element.word("device") or "disk", element.value("source", "file")
    if not has_medium(element):
        if device == "disk":
            raise ValueError("it needs a <source file=…/>")
        return
    if device == "floppy" or _bus(element) == "fdc":
        raise ValueError("a floppy is not supported; put its files on a CD-ROM")
    is_optional = element.value("source", "startupPolicy") == "optional"
    if is_optional and not os.path.exists(os.path.join(directory, source)):
        machine.notes.append(f"line {element.line}: the optional {source!r} is missing")
        return
    declared_format = element.value("driver", "type").lower()
    disk = images.disk_at(images.readable(source, directory), declared_format, device == "cdrom")
    disk.bus = _bus(element) or disk.bus
    disk.is_readonly |= bool(element.all("readonly"))
    disk.boot_order = parse_count(element.value("boot", "order")) if element.all("boot") else 0
    disk.serial = element.value("serial")
    machine.disks.append(disk)
    if listed := element.value("backingStore/source", "file"):
        named = next(images.backing_files(disk.path), "") if disk.format != "raw" else ""
        if os.path.realpath(named) != os.path.realpath(os.path.join(directory, listed)):
            truth = f"rests on {named!r}" if named else "names no backing file"
            machine.notes.append(f"{source!r} {truth}, so the <backingStore> is not used")
