"""From a libvirt domain file to a machine."""

import os
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice

from uemfs.model.placeholders import filled
from uemfs.vm import drives, images, omissions, spec, subset, xml_tree
from uemfs.vm.spec import Card, Uefi, VmSpec, parse_count
from uemfs.vm.xml_tree import Element

MAX_SHOWN = 100

_BOARDS = r"pc|ubuntu|pc-i440fx-.+|pc-[01]\.\d+|(q35|ubuntu-q35|pc-q35-.+)"
_LIBVIRT_ONLY_FEATURES = ("cmt", "mbm_total", "mbm_local", "ospke", "osxsave")


def read(path: str, facts: Mapping[str, str]) -> VmSpec:
    """Raises ValueError or OSError, either of which names the file and the line."""
    with open(path, "rb") as file:
        data = file.read(xml_tree.MAX_BYTES + 1)
    with _errors_at(repr(os.path.basename(path))):
        root, notes = _first_domain(list(islice(xml_tree.parse(data), 3)))
        for mac in root.all("devices/interface/mac") if facts["size"] != "1" else ():
            if "%{" not in mac.attributes.get("address", ""):  # or all members would have it
                mac.attributes["address"] = ""
        _fill(root, facts)
        if refused := list(islice(subset.violations(root), MAX_SHOWN)):
            raise ValueError(f"not supported: {'; '.join(refused)}")
        machine = _machine(root, os.path.dirname(path))
    machine.notes += (*notes, *omissions.notes(root))
    return machine


def _first_domain(roots: list[Element]) -> tuple[Element, list[str]]:
    """virt-install prints a guest twice: for its first start, and for the later ones."""
    if not roots:
        raise ValueError("it holds no XML; save what `virsh dumpxml` prints")
    for root in roots:
        if root.name != "domain":
            culprit = f"line {root.line}: it holds a <{root.name[:60]}>"
            raise ValueError(f"{culprit}, and no libvirt <domain>")
    first, *later = roots
    if len(later) > 1 or any(it.value("name") != first.value("name") for it in later):
        raise ValueError(f"line {later[-1].line}: another <domain>; keep each in a file of its own")
    note = "the first <domain> is booted; that of line {} is for the guest's later starts"
    return first, [note.format(it.line) for it in later]


@contextmanager
def _errors_at(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    except OSError as error:
        culprit = "" if error.filename is None else f"{error.filename!r}: "
        raise OSError(error.errno, f"{place}: {culprit}{error.strerror}") from None


def _fill(element: Element, facts: Mapping[str, str]) -> None:
    element.text = filled(element.text, facts)
    element.attributes = {key: filled(value, facts) for key, value in element.attributes.items()}
    for child in element.children:
        _fill(child, facts)


def _machine(root: Element, directory: str) -> VmSpec:
    machine = VmSpec(
        boot_kinds=[it.word("dev") for it in root.all("os/boot")],
        append=" ".join(line.strip() for line in root.value("os/cmdline").splitlines()),
        accel="tcg" if root.word("type") == "qemu" else "auto",
        reboots=root.value("on_reboot").lower() != "destroy",
        has_local_time=root.value("clock", "offset").lower() == "localtime",
        has_video=any(it.value("model", "type") != "none" for it in root.all("devices/video")),
        has_rng=bool(root.all("devices/rng")),
        cards=[],
    )
    disks = drives.in_order(root.all("devices/disk"))
    parts = (*root.children, *root.all("os/*"), *root.all("cpu/*"), *root.all("sysinfo/entry"))
    for element in (*parts, *disks, *root.all("devices/interface")):
        with _errors_at(f"line {element.line}: <{element.name}>"):
            _apply(machine, element, directory)
    if root.value("os/smbios", "mode").lower() == "sysinfo":
        machine.smbios = list(_smbios(root))
    machine.cards = machine.cards or [Card()]
    return machine


def _apply(machine: VmSpec, element: Element, directory: str) -> None:
    match element.name:
        case "memory":
            machine.mem = parse_count(element.text) * subset.UNITS[element.word("unit") or "kib"]
        case "vcpu":
            machine.cpus = parse_count(element.word("current") or element.text)
        case "os":
            _firmware(machine, element, directory)
        case "type":
            machine.board = _board(element.attributes.get("machine", "pc"))
        case "kernel" | "initrd":
            setattr(machine, element.name, images.readable(element.text, directory))
        case "cpu":
            is_custom = element.word("mode") in ("", "custom")
            if is_custom and element.word("match") != "minimum" and element.value("model"):
                machine.cpu.model = spec.parse_cpu_name(element.value("model"))
        case "feature" if element.word("name") not in _LIBVIRT_ONLY_FEATURES:
            name = spec.parse_cpu_name(element.word("name"))
            machine.cpu.features[name] = element.word("policy") != "disable"
            if element.word("policy") in ("", "require", "force"):
                machine.cpu.required.add(name)
        case "topology":
            levels = ("sockets", "dies", "cores", "threads")
            machine.cpu.topology = {it: parse_count(element.word(it) or "1") for it in levels}
        case "entry":
            machine.fw_cfg.append(_blob(element, directory))
        case "disk":
            drives.add(machine, element, directory)
        case "interface":
            if len(machine.cards) == spec.MAX_CARDS:
                raise ValueError(f"a machine takes {spec.MAX_CARDS} cards")
            machine.cards.append(_card(element))


def _board(name: str) -> str:
    """Without the version, which the node's QEMU may not know."""
    if match := re.fullmatch(_BOARDS, name.lower()):
        return "q35" if match[1] else "pc"
    raise ValueError(f"machine={name[:60]!r} is not supported (use pc or q35)")


def _firmware(machine: VmSpec, system: Element, directory: str) -> None:
    def path(text: str) -> str:
        return text and os.path.join(os.getcwd(), directory, text)

    code, kind = system.value("loader"), system.value("loader", "type").lower()
    if code and kind != "pflash":
        machine.firmware = images.readable(code, directory)
    elif kind == "pflash" or system.word("firmware") == "efi":
        wanted = {it.word("name"): it.word("enabled") for it in system.all("firmware/feature")}
        wanted["requires-smm"] = system.value("loader", "secure").lower()
        machine.uefi = Uefi(
            code=path(code),
            variables=path(system.value("nvram") or system.value("nvram/source", "file")),
            template=path(system.value("nvram", "template")),
            features={name: it == "yes" for name, it in wanted.items() if it},
            is_stateless=system.value("loader", "stateless").lower() == "yes",
        )


def _smbios(root: Element) -> Iterator[dict[str, str]]:
    for name, (number, _) in subset.SMBIOS.items():
        for entry in root.all(f"sysinfo/{name}/entry"):
            yield {"type": str(number), entry.word("name") or "value": entry.text}


def _blob(entry: Element, directory: str) -> dict[str, str]:
    name, file = entry.attributes.get("name", ""), entry.attributes.get("file")
    content = {"file": images.readable(file, directory)} if file else {"string": entry.text}
    return {"name": name, **content}


def _card(interface: Element) -> Card:
    kind, bridge = interface.word("type"), interface.value("source", "bridge")
    network = interface.value("source", "network")
    if not kind or (kind == "bridge" and not bridge) or (kind == "user" and bridge):
        raise ValueError("it needs type='user', or type='bridge' and a <source bridge=…/>")
    card = Card(interface.value("model", "type").lower().partition("-")[0] or "virtio")
    if address := interface.value("mac", "address"):
        card.mac = spec.parse_mac(address)
    if interface.all("boot"):
        card.boot_order = parse_count(interface.value("boot", "order"))
    if interface.value("link", "state").lower() == "down":
        return card
    if kind == "bridge":
        card.net = spec.parse_net(f"bridge:{bridge}")
    elif kind == "user" or (kind, network) == ("network", "default"):  # which is NAT too
        card.net = "user"
    else:  # it may be isolated on purpose
        name = network or interface.value("source", "dev")
        card.foreign_net = f"line {interface.line}: the {kind} interface to {name[:60]!r}"
    return card


def unplug_missing_networks(machine: VmSpec) -> list[str]:
    """Unplugs the cards whose network is missing, and says so. Raises ValueError.

    A domain file names the networks of another host. NAT does not stand in, since the network
    may have been isolated on purpose.
    """
    notes = []
    for card in machine.cards:
        if cause := _why_missing(card):
            if machine.is_net_chosen or not (machine.kernel or machine.disks):
                raise ValueError(f"{cause}; net=user gives the guest NAT")
            card.net = "none"
            notes.append(f"{cause}, so its card is unplugged; choose net=user or net=bridge:NAME")
    return notes


def _why_missing(card: Card) -> str:
    if card.foreign_net:
        return f"{card.foreign_net} is one that only libvirt has"
    bridge = card.net.partition(":")[2]
    is_missing = bridge and bridge not in dict(socket.if_nameindex()).values()
    return f"this node has no bridge {bridge!r}" if is_missing else ""
