"""A machine as its user describes it, and the checks on its values. Bad ones raise ValueError."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

ACCELERATORS = ("auto", "kvm", "tcg")
BOARDS = ("pc", "q35")
BUSES = ("virtio", "sata", "ide", "scsi")
CARDS = ("virtio", "e1000", "e1000e", "rtl8139")
FORMATS = ("raw", "qcow2", "vmdk", "vdi", "vhdx", "vpc")


@dataclass
class Disk:
    path: str  # absolute, like all paths here
    format: str
    bus: str = "virtio"
    is_cdrom: bool = False
    is_readonly: bool = False
    boot_order: int = 0  # those that have one boot before the rest


@dataclass
class Machine:
    disks: list[Disk] = field(default_factory=list)
    boots_cdrom_first: bool = False
    kernel: str = ""
    initrd: str = ""
    append: str = ""
    firmware: str = ""
    board: str = "pc"
    accel: str = "auto"
    card: str = "virtio"
    mac: str = ""
    net: str = "none"  # or `user`, or `bridge:NAME`
    forwards: list[tuple[int, int]] = field(default_factory=list)  # the node's port, the guest's
    reboots: bool = True
    has_local_time: bool = False
    cpus: int = 0  # these two are wishes, which the job's share overrules
    mem: int = 0


def one_of(text: str, choices: Collection[str]) -> str:
    if text.lower() not in choices:
        raise ValueError(f"{text[:60]!r} is not one of {', '.join(choices)}")
    return text.lower()


def parse_mac(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f][02468ace]([:-][0-9a-f]{2}){5}", text.lower()):
        raise ValueError(f"{text[:60]!r} is not a card's address, like 52:54:00:12:34:56")
    return text.lower().replace("-", ":")


def parse_net(text: str) -> str:
    if re.fullmatch(r"bridge:[\w.][\w.-]{0,14}", text, re.ASCII):
        return text
    if text.lower() not in ("none", "user"):
        raise ValueError(f"{text[:60]!r} is not none, user or bridge:NAME")
    return text.lower()


def parse_ports(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,5}):(\d{1,5})", text, re.ASCII)
    if not match or not all(0 < int(port) < 65536 for port in match.groups()):
        raise ValueError(f"{text[:60]!r} is not the node's port and the guest's, like 2222:22")
    return int(match[1]), int(match[2])
