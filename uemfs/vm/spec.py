"""A machine as its user describes it, and the checks on its values. Bad ones raise ValueError."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

ACCELERATORS = ("auto", "kvm", "tcg")
BOARDS = ("pc", "q35")
BUSES = ("virtio", "sata", "ide", "scsi", "usb")
CARDS = ("virtio", "e1000", "e1000e", "rtl8139", "pcnet", "ne2k_pci", "vmxnet3")
FORMATS = ("raw", "qcow2", "vmdk", "vdi", "vhdx", "vpc")
MAX_CARDS = 8


@dataclass
class Disk:
    path: str  # absolute, like all paths here
    format: str
    bus: str = "virtio"
    is_cdrom: bool = False
    is_readonly: bool = False
    boot_order: int = 0  # those that have one boot before the rest
    serial: str = ""


@dataclass
class Card:
    model: str = "virtio"
    mac: str = ""
    net: str = "none"  # or `user`, or `bridge:NAME`
    foreign_net: str = ""  # one that only libvirt can give
    boot_order: int = 0


@dataclass
class Processor:
    model: str = "max"
    features: dict[str, bool] = field(default_factory=dict)
    required: set[str] = field(default_factory=set)
    topology: dict[str, int] = field(default_factory=dict)  # sockets, dies, cores, threads


@dataclass
class Uefi:
    """What is asked for. Each path may be empty, or of another host."""

    code: str = ""
    variables: str = ""
    template: str = ""
    features: dict[str, bool] = field(default_factory=dict)
    is_stateless: bool = False


@dataclass
class VmSpec:
    disks: list[Disk] = field(default_factory=list)
    boot_kinds: list[str] = field(default_factory=list)  # of hd, cdrom and network; the rest follow
    kernel: str = ""
    initrd: str = ""
    append: str = ""
    firmware: str = ""
    uefi: Uefi | None = None
    flash: list[Disk] = field(default_factory=list)  # UEFI's code and variables, once found
    is_net_chosen: bool = False  # by an option, and not by the file
    has_smm: bool = False
    board: str = "pc"
    accel: str = "auto"
    cpu: Processor = field(default_factory=Processor)
    cards: list[Card] = field(default_factory=lambda: [Card()])
    forwards: list[tuple[int, int]] = field(default_factory=list)  # the node's port, the guest's
    reboots: bool = True
    has_local_time: bool = False
    has_video: bool = False
    has_rng: bool = False
    smbios: list[dict[str, str]] = field(default_factory=list)
    fw_cfg: list[dict[str, str]] = field(default_factory=list)
    cpus: int = 0  # these two are what the file asks for; the job's resources decide
    mem: int = 0
    notes: list[str] = field(default_factory=list)  # for the user: what the guest does not get


def one_of(text: str, choices: Collection[str]) -> str:
    if text.lower() not in choices:
        raise ValueError(f"{text[:60]!r} is not one of {', '.join(choices)}")
    return text.lower()


def parse_count(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,18}", text):
        raise ValueError(f"{text[:60]!r} is not a whole number above zero")
    return int(text)


def parse_cpu_name(text: str) -> str:
    """Of a model or a feature."""
    if not re.fullmatch(r"\w[\w.-]{0,59}", text, re.ASCII):
        raise ValueError(f"{text[:60]!r} is not the name of a CPU or of its feature")
    return text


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
