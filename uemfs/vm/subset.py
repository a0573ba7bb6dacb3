"""The part of libvirt's domain XML that is accepted."""

from collections.abc import Collection, Iterator

from uemfs.vm import spec
from uemfs.vm.xml_tree import Element

UNITS = {"b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}
SMBIOS = {  # by libvirt's name of a table: its type, and its fields
    "bios": (0, ("vendor", "version", "date", "release")),
    "system": (1, ("manufacturer", "product", "version", "serial", "uuid", "sku", "family")),
    "baseBoard": (2, ("manufacturer", "product", "version", "serial", "asset", "location")),
    "chassis": (3, ("manufacturer", "version", "serial", "asset", "sku")),
    "oemStrings": (11, ()),
}

ANY = None
TEXT = ""
_YES_NO = ("yes", "no")
_VIRTIO = ("virtio", "virtio-transitional", "virtio-non-transitional")


def _any(names: str) -> dict[str, Collection[str] | None]:
    return dict.fromkeys(names.split(), ANY)


def _under(parent: str, names: str) -> list[str]:
    return [f"domain/{parent}/{name}".replace("//", "/") for name in names.split()]


# By each element's path: its attributes, and the values that they may have. TEXT is its content.
ELEMENTS: dict[str, dict[str, Collection[str] | None]] = {
    "domain": {"type": ("kvm", "qemu", "hvf", "test"), "id": ANY},  # the last is a dry run's
    **{path: {TEXT: ANY} for path in _under("", "name uuid title description on_crash")},
    "domain/memory": {"unit": UNITS, "dumpCore": ANY, TEXT: ANY},
    "domain/currentMemory": {"unit": UNITS, TEXT: ANY},
    "domain/vcpu": {**_any("placement cpuset current"), TEXT: ANY},
    "domain/os": {"firmware": ("bios", "efi")},
    "domain/os/type": {"arch": ("x86_64", "i686"), "machine": ANY, TEXT: ("hvm",)},
    "domain/os/boot": {"dev": ("hd", "cdrom", "fd", "network")},
    "domain/os/firmware": {},
    "domain/os/firmware/feature": {"name": ("secure-boot", "enrolled-keys"), "enabled": _YES_NO},
    "domain/os/loader": {
        "type": ("rom", "pflash"),
        "format": ("raw", "qcow2"),
        **dict.fromkeys(("readonly", "secure", "stateless"), _YES_NO),
        TEXT: ANY,
    },
    "domain/os/nvram": {"type": ("file",), **_any("template templateFormat format"), TEXT: ANY},
    "domain/os/nvram/source": {"file": ANY},
    "domain/os/smbios": {"mode": ("emulate", "host", "sysinfo", "none")},
    **{path: {TEXT: ANY} for path in _under("os", "kernel initrd cmdline")},
    "domain/sysinfo": {"type": ("smbios", "fwcfg")},
    "domain/sysinfo/entry": {"name": ANY, "file": ANY, TEXT: ANY},
    **{f"domain/sysinfo/{table}": {} for table in SMBIOS},
    **{f"domain/sysinfo/{it}/entry": {"name": SMBIOS[it][1], TEXT: ANY} for it in SMBIOS},
    "domain/features": {},
    "domain/cpu": {
        "mode": ("host-passthrough", "host-model", "maximum", "custom"),
        **_any("match check migratable"),
    },
    "domain/cpu/model": {"fallback": ANY, TEXT: ANY},
    "domain/cpu/feature": {"policy": ("require", "force", "optional", "disable"), "name": ANY},
    "domain/cpu/topology": {**_any("sockets dies cores threads"), "clusters": ("1",)},
    "domain/clock": {"offset": ("utc", "localtime")},
    "domain/on_poweroff": {TEXT: ("destroy",)},
    "domain/on_reboot": {TEXT: ("restart", "destroy")},
    "domain/devices": {},
    "domain/devices/emulator": {TEXT: ANY},
    "domain/devices/disk": {
        "type": ("file", "block"),
        "device": ("disk", "cdrom", "floppy"),
        "model": _VIRTIO,
        "snapshot": ANY,
    },
    "domain/devices/disk/driver": {
        "name": ("qemu",),
        "type": spec.FORMATS,
        **_any("cache io discard discard_no_unref detect_zeroes copy_on_read error_policy"),
        **_any("rerror_policy queues queue_size iothread ioeventfd event_idx packed"),
    },
    "domain/devices/disk/source": _any("file index startupPolicy"),
    "domain/devices/disk/boot": {"order": ANY},
    "domain/devices/disk/target": {
        "bus": (*spec.BUSES, "fdc"),
        **_any("dev tray removable rotation_rate"),
    },
    "domain/devices/disk/serial": {TEXT: ANY},
    "domain/devices/disk/readonly": {},
    "domain/devices/disk/transient": {"shareBacking": ANY},
    "domain/devices/interface": {
        "type": ("user", "network", "bridge", "direct"),
        "trustGuestRxFilters": ANY,
    },
    "domain/devices/interface/source": _any("bridge network portid portgroup dev mode"),
    "domain/devices/interface/mac": _any("address type check"),
    "domain/devices/interface/model": {"type": (*spec.CARDS, *_VIRTIO[1:])},
    "domain/devices/interface/link": {"state": ("up", "down")},
    "domain/devices/interface/boot": {"order": ANY},
    "domain/devices/tpm": {"model": ANY},
    "domain/devices/tpm/backend": {
        "type": ("emulator",),
        **_any("version persistent_state debug"),
    },
}
# Other programs' notes, the host's tuning, and what every machine has. Nothing in them is checked.
PASSED_OVER = {
    *_under("", "metadata resource seclabel pm on_lockfailure maxMemory memoryBacking memtune"),
    *_under("", "vcpus cputune numatune blkiotune iothreads iothreadids defaultiothread perf"),
    *_under("os", "bootmenu bios"),
    *_under("features", "acpi apic pae hap smm vmport vmcoreinfo pvspinlock pmu ioapic ps2 msrs"),
    *_under("cpu", "vendor cache maxphysaddr"),
    *_under("clock", "timer"),
    *_under("devices", "controller serial console input audio memballoon video rng panic"),
    *_under("devices/disk", "address alias backingStore iotune source/seclabel"),
    *_under("devices/disk/driver", "iothreads metadata_cache"),
    *_under("devices/interface", "address alias target driver backend rom mtu bandwidth tune"),
    *_under("devices/tpm", "address alias backend/active_pcr_banks backend/profile"),
}
# What a guest runs without. The user is told of each.
LEFT_OUT = {
    *_under("", "genid cpu/numa features/hyperv features/kvm features/viridian"),
    *_under("devices", "graphics sound channel redirdev redirfilter smartcard hub parallel"),
    *_under("devices", "watchdog vsock iommu disk/wwn disk/vendor disk/product"),
}
_REPEATABLE = {
    *_under("", "os/boot os/firmware/feature cpu/feature devices/disk devices/interface"),
    *(path for path in ELEMENTS if path.startswith("domain/sysinfo")),
}
_REMEDIES = {
    "hostdev": "a guest gets none of the node's devices",
    "filesystem": "a guest gets none of the node's directories; put the files in an image",
    "shareable": "each guest writes to a copy of its own",
    "portForward": "use forward=",
    "dev": "if each node has this device, name it with file=",
    "pool": "name with file= the path that `virsh vol-path` prints",
}
_SHOWN_CHARS = 60


def violations(element: Element, path: str = "") -> Iterator[str]:
    """All that lies outside the subset, each with its line."""
    path, where = f"{path}/{element.name}".lstrip("/"), f"line {element.line}: "
    name = element.name[:_SHOWN_CHARS]
    if path not in ELEMENTS:
        if path not in PASSED_OVER and path not in LEFT_OUT:
            yield f"{where}<{name}>{_remedy(name)}"
        return
    allowed = ELEMENTS[path]
    for key, value in (element.attributes | ({TEXT: element.text} if element.text else {})).items():
        choices = allowed.get(key, ())
        if choices is ANY or value.lower() in choices or key.startswith("xmlns:"):
            continue
        shown = repr(value[:_SHOWN_CHARS])
        culprit = f"<{name} {key[:_SHOWN_CHARS]}={shown}>" if key else f"{shown} in <{name}>"
        yield where + culprit + (f" (use {' or '.join(choices)})" if choices else _remedy(key))
    seen = set()
    for child in element.children:
        inner = f"{path}/{child.name}"
        if child.name in seen and inner in ELEMENTS and inner not in _REPEATABLE:
            yield f"line {child.line}: a second <{child.name}>"
        seen.add(child.name)
        yield from violations(child, path)


def _remedy(name: str) -> str:
    return f" ({_REMEDIES[name]})" if name in _REMEDIES else ""
