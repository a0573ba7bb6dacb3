"""The arguments of `boot`."""

from uemfs.vm import domain, images, spec, uefi
from uemfs.vm.resources import VmResources
from uemfs.vm.spec import Processor, VmSpec, one_of

KEYS = (
    *("accel", "append", "board", "bus", "card", "cdrom", "cpu", "disk", "firmware"),
    *("format", "forward", "initrd", "kernel", "mac", "net", "reboot"),
)
_TERMS = {"cpus": "cpus=4", "vcpu": "cpus=4", "smp": "cpus=4", "mem": "mem=4G", "memory": "mem=4G"}
_SWITCH = {"on": True, "yes": True, "true": True, "off": False, "no": False, "false": False}


def read(arguments: list[str], resources: VmResources) -> VmSpec:
    """Raises ValueError, or OSError for a file."""
    if not arguments:
        raise ValueError("usage: boot IMAGE_OR_XML [K=V...]")
    pairs = [_pair(word) for word in arguments[1:]]
    machine = _machine_from(images.readable(arguments[0]), dict(pairs).get("format", ""), resources)
    # A bus is for the disks that come later too.
    for key, value in sorted(pairs, key=lambda pair: pair[0] == "bus"):
        try:
            _set(machine, key, value)
        except ValueError as error:
            raise ValueError(f"{key}=: {error}") from None
    _check(machine)
    if machine.uefi and not machine.firmware:
        uefi.load(machine, machine.uefi)
    return machine


def _pair(word: str) -> tuple[str, str]:
    key, is_pair, value = word.partition("=")
    key = key.lower()
    if is_pair and key in KEYS:
        return key, value
    if key in _TERMS:
        raise ValueError(
            f"{key}= is no option; the guest gets the job's, as in {_TERMS[key]}/clone"
        )
    raise ValueError(
        f"{word[:60]!r} is no option: each is K=V, quoted if it has a space, where K is one of"
        f" {', '.join(KEYS)}"
    )


def _machine_from(path: str, declared_format: str, resources: VmResources) -> VmSpec:
    if declared_format:
        return VmSpec([images.disk_at(path, one_of(declared_format, spec.FORMATS))])
    match images.kind_of(path):
        case "xml":
            return domain.read(path, resources.facts)
        case "kernel":
            return VmSpec(kernel=path)
    return VmSpec([images.disk_at(path)])


def _set(machine: VmSpec, key: str, value: str) -> None:
    match key:
        case "kernel" | "initrd" | "firmware":
            setattr(machine, key, images.readable(value))
        case "append":
            machine.append = value
        case "disk" | "cdrom":
            machine.disks.append(images.disk_at(images.readable(value), is_cdrom=key == "cdrom"))
        case "bus":
            bus = one_of(value, spec.BUSES)
            for disk in machine.disks:
                disk.bus = disk.bus if disk.is_cdrom else bus
        case "accel":
            machine.accel = one_of(value, spec.ACCELERATORS)
        case "board":
            machine.board = one_of(value, spec.BOARDS)
        case "cpu":
            if value.isdigit() and value != "486":
                raise ValueError("it names a model; the number is the job's, as in cpus=4/clone")
            machine.cpu = Processor(spec.parse_cpu_name(value), topology=machine.cpu.topology)
        case "card":
            for card in machine.cards:
                card.model = one_of(value, spec.CARDS)
        case "mac":
            machine.cards[0].mac = spec.parse_mac(value)
        case "net":
            machine.is_net_chosen = True
            for card in machine.cards:
                card.net, card.foreign_net = spec.parse_net(value), ""
        case "forward":
            machine.forwards.append(spec.parse_ports(value))
        case "reboot":
            machine.reboots = _SWITCH[one_of(value, _SWITCH)]


def _check(machine: VmSpec) -> None:
    boots_network = "network" in machine.boot_kinds or any(it.boot_order for it in machine.cards)
    if not (machine.kernel or machine.disks or boots_network):
        raise ValueError("the machine has neither a disk nor a kernel")
    if not machine.kernel and (machine.initrd or machine.append):
        raise ValueError("an initrd or a command line needs a kernel; name one with kernel=")
    if machine.forwards and all(card.net != "user" for card in machine.cards):
        raise ValueError("forward= needs net=user")
