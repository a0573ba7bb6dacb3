"""From a libvirt domain file to a machine."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice

from uemfs.machine import design, images, markup, subset
from uemfs.machine.design import Disk, Machine
from uemfs.machine.markup import Element

MAX_SHOWN = 100

_BUS_OF_PREFIX = {"vd": "virtio", "hd": "ide", "sd": "scsi"}
_FILES = {"kernel": "kernel", "initrd": "initrd", "loader": "firmware"}


def read(path: str, facts: Mapping[str, str]) -> Machine:
    """Raises ValueError or OSError, either of which names the file and the line."""
    with open(path, "rb") as file:
        data = file.read(markup.MAX_BYTES + 1)
    with _blaming(repr(os.path.basename(path))):
        root = markup.parse(data)
        if root.name != "domain":
            raise ValueError(f"it holds a <{root.name[:60]}>, and no libvirt <domain>")
        for mac in root.all("devices/interface/mac") if facts["size"] != "1" else ():
            if "%{" not in mac.attributes.get("address", ""):  # or all members would have it
                mac.attributes["address"] = "%{mac}"
        _fill(root, facts)
        if refused := list(islice(subset.violations(root), MAX_SHOWN)):
            raise ValueError(f"not supported: {'; '.join(refused)}")
        return _machine(root, os.path.dirname(path))


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    except OSError as error:
        culprit = "" if error.filename is None else f"{error.filename!r}: "
        raise OSError(error.errno, f"{place}: {culprit}{error.strerror}") from None


def _fill(element: Element, facts: Mapping[str, str]) -> None:
    def filled(text: str) -> str:
        return re.sub(r"%\{(\w+)\}", lambda match: facts.get(match[1], match[0]), text)

    element.text = filled(element.text)
    element.attributes = {key: filled(value) for key, value in element.attributes.items()}
    for child in element.children:
        _fill(child, facts)


def _machine(root: Element, directory: str) -> Machine:
    machine = Machine(
        boots_cdrom_first=root.value("os/boot", "dev").lower() == "cdrom",
        append=" ".join(line.strip() for line in root.value("os/cmdline").splitlines()),
        accel="tcg" if root.attributes.get("type", "").lower() == "qemu" else "auto",
        reboots=root.value("on_reboot").lower() != "destroy",
        has_local_time=root.value("clock", "offset").lower() == "localtime",
    )
    disks = sorted(root.all("devices/disk"), key=_place)
    others = (*root.children, *(it for system in root.all("os") for it in system.children))
    for element in (*others, *disks, *root.all("devices/interface")):
        with _blaming(f"line {element.line}: <{element.name}>"):
            _apply(machine, element, directory)
    return machine


def _apply(machine: Machine, element: Element, directory: str) -> None:
    match element.name:
        case "memory":
            unit = subset.UNITS[element.attributes.get("unit", "KiB").lower()]
            machine.mem = _count(element.text) * unit
        case "vcpu":
            machine.cpus = _count(element.text)
        case "type":
            machine.board = _board(element.attributes.get("machine", "pc"))
        case "kernel" | "initrd" | "loader":
            setattr(machine, _FILES[element.name], images.readable(element.text, directory))
        case "disk":
            machine.disks += _disks(element, directory)
        case "interface":
            _connect(machine, element)


def _count(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,18}", text):
        raise ValueError(f"{text[:60]!r} is not a whole number above zero")
    return int(text)


def _board(name: str) -> str:
    """Without the version, which the node's QEMU may not know."""
    if match := re.fullmatch(r"pc|pc-i440fx-.+|(q35|pc-q35-.+)", name.lower()):
        return "q35" if match[1] else "pc"
    raise ValueError(f"machine={name[:60]!r} is not supported (use pc or q35)")


def _place(disk: Element) -> tuple[int, str]:
    """The guest finds vda before vdb, whichever the file names first."""
    name = disk.value("target", "dev")
    return len(name), name[2:]


def _disks(element: Element, directory: str) -> list[Disk]:
    is_cdrom = element.attributes.get("device", "").lower() == "cdrom"
    if not (source := element.value("source", "file")):
        if is_cdrom:  # an empty drive
            return []
        raise ValueError("it needs a <source file=…/>")
    declared_format = element.value("driver", "type").lower()
    disk = images.disk_at(images.readable(source, directory), declared_format, is_cdrom)
    implied = _BUS_OF_PREFIX.get(element.value("target", "dev")[:2], disk.bus)
    disk.bus = element.value("target", "bus").lower() or implied
    disk.is_readonly |= bool(element.all("readonly"))
    disk.boot_order = _count(element.value("boot", "order")) if element.all("boot") else 0
    return [disk]


def _connect(machine: Machine, interface: Element) -> None:
    kind, bridge = interface.attributes.get("type", "").lower(), interface.value("source", "bridge")
    if not kind or (kind == "bridge") != bool(bridge):
        raise ValueError("it needs type='user', or type='bridge' and a <source bridge=…/>")
    machine.net = design.parse_net(f"bridge:{bridge}" if bridge else "user")
    machine.card = interface.value("model", "type").lower() or machine.card
    if address := interface.value("mac", "address"):
        machine.mac = design.parse_mac(address)
