"""The part of libvirt's domain XML that is understood."""

from collections.abc import Collection, Iterator

from uemfs.machine import design
from uemfs.machine.markup import Element

UNITS = {"b": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}

ANY = None
_SERIAL = {"type": ("pty", "stdio")}
_TUNING = dict.fromkeys(("cache", "io", "discard"), ANY)  # of writes, which never reach the image

# By each element's path: its attributes, and the values that they may have. TEXT is its content.
TEXT = ""
ELEMENTS: dict[str, dict[str, Collection[str] | None]] = {
    "domain": {"type": ("kvm", "qemu"), "id": ANY},
    **{f"domain/{name}": {TEXT: ANY} for name in ("name", "uuid", "title", "description")},
    "domain/memory": {"unit": UNITS, TEXT: ANY},
    "domain/currentMemory": {"unit": UNITS, TEXT: ANY},
    "domain/vcpu": {"placement": ("static",), TEXT: ANY},
    "domain/os": {},
    "domain/os/type": {"arch": ("x86_64", "i686"), "machine": ANY, TEXT: ("hvm",)},
    "domain/os/boot": {"dev": ("hd", "cdrom")},
    "domain/os/loader": {"type": ("rom",), "readonly": ("yes",), TEXT: ANY},
    **{f"domain/os/{name}": {TEXT: ANY} for name in ("kernel", "initrd", "cmdline")},
    "domain/features": {},
    **{f"domain/features/{name}": {} for name in ("acpi", "apic", "pae")},
    "domain/features/vmport": {"state": ANY},
    "domain/cpu": {
        "mode": ("host-passthrough", "host-model", "maximum"),
        "check": ANY,
        "migratable": ANY,
    },
    "domain/clock": {"offset": ("utc", "localtime")},
    "domain/on_poweroff": {TEXT: ("destroy",)},
    "domain/on_reboot": {TEXT: ("restart", "destroy")},
    "domain/on_crash": {TEXT: ("destroy",)},
    "domain/devices": {},
    "domain/devices/emulator": {TEXT: ANY},
    "domain/devices/disk": {"type": ("file",), "device": ("disk", "cdrom")},
    "domain/devices/disk/driver": {"name": ("qemu",), "type": design.FORMATS, **_TUNING},
    "domain/devices/disk/source": {"file": ANY, "index": ANY},
    "domain/devices/disk/boot": {"order": ANY},
    "domain/devices/disk/target": {"dev": ANY, "bus": design.BUSES},
    "domain/devices/disk/readonly": {},
    "domain/devices/disk/transient": {},
    "domain/devices/interface": {"type": ("user", "bridge")},
    "domain/devices/interface/source": {"bridge": ANY},
    "domain/devices/interface/mac": {"address": ANY},
    "domain/devices/interface/model": {"type": design.CARDS},
    "domain/devices/interface/target": {"dev": ANY},
    "domain/devices/serial": {**_SERIAL},
    "domain/devices/serial/source": {"path": ANY},
    "domain/devices/serial/target": {"type": ("isa-serial",), "port": ("0",)},
    "domain/devices/serial/target/model": {"name": ("isa-serial",)},
    "domain/devices/console": {**_SERIAL, "tty": ANY},
    "domain/devices/console/source": {"path": ANY},
    "domain/devices/console/target": {"type": ("serial",), "port": ("0",)},
    "domain/devices/input": {"type": ("mouse", "keyboard", "tablet"), "bus": ANY},
    "domain/devices/audio": {"type": ("none",), "id": ANY},
}
# Other programs' notes, and what libvirt adds to each file that it saves. Nothing in them is read.
PASSED_OVER = (
    *(f"domain/{name}" for name in ("metadata", "resource", "seclabel", "pm", "clock/timer")),
    *(f"domain/devices/{name}" for name in ("controller", "memballoon", "disk/backingStore")),
    *(
        f"domain/devices/{device}/{name}"
        for device in ("disk", "interface", "serial", "console", "input")
        for name in ("address", "alias")
    ),
)
_REPEATABLE = ("domain/os/boot", "domain/devices/disk", "domain/devices/input")
_SHOWN_CHARS = 60


def violations(element: Element, path: str = "") -> Iterator[str]:
    """All that lies outside the subset, each with its line."""
    path, where = f"{path}/{element.name}".lstrip("/"), f"line {element.line}: "
    name = element.name[:_SHOWN_CHARS]
    if path not in ELEMENTS:
        if path not in PASSED_OVER:
            yield f"{where}<{name}>"
        return
    allowed = ELEMENTS[path]
    for key, value in (element.attributes | ({TEXT: element.text} if element.text else {})).items():
        choices = allowed.get(key, ())
        if choices is ANY or value.lower() in choices or key.startswith("xmlns:"):
            continue
        shown = repr(value[:_SHOWN_CHARS])
        culprit = f"<{name} {key[:_SHOWN_CHARS]}={shown}>" if key else f"{shown} in <{name}>"
        yield where + culprit + (f" (use {' or '.join(choices)})" if choices else "")
    seen = set()
    for child in element.children:
        inner = f"{path}/{child.name}"
        if child.name in seen and inner in ELEMENTS and inner not in _REPEATABLE:
            yield f"line {child.line}: a second <{child.name}>"
        seen.add(child.name)
        yield from violations(child, path)
