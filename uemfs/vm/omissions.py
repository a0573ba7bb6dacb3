"""What a domain file asks for and the guest does not get, in words for its user."""

from collections.abc import Iterator

from uemfs.vm import drives, subset
from uemfs.vm.xml_tree import Element

MAX_SHOWN = 40


def notes(root: Element) -> Iterator[str]:
    found = [it for path in subset.LEFT_OUT for it in root.all(path.removeprefix("domain/"))]
    found += [it for it in root.all("devices/*") if _is_left_out(it)]
    found += [it for it in root.all("os/smbios") if it.word("mode") == "host"]
    if found:
        found.sort(key=lambda it: it.line)
        names = [f"<{it.name}> (line {it.line})" for it in found[:MAX_SHOWN]]
        yield f"left out: {', '.join(names)}" + ", …" * (len(found) > MAX_SHOWN)
    for port in (*root.all("devices/serial"), *root.all("devices/console")):
        if not _is_left_out(port) and port.word("type") not in ("", "pty", "stdio"):
            yield f"line {port.line}: <{port.name}> leads to the job's stdin and stdout instead"
            break
    for controller in root.all("devices/controller"):
        is_virtio = controller.word("model").startswith("virtio")
        if controller.word("type") == "scsi" and controller.word("model") and not is_virtio:
            yield f"line {controller.line}: the SCSI controller is virtio-scsi instead"
            break
    if root.value("on_crash").lower() not in ("", "destroy"):
        yield "a panic ends the job, whatever <on_crash> says"


def _is_left_out(device: Element) -> bool:
    """For devices of which only some kinds are supported."""
    match device.name:
        case "tpm":
            return True
        case "memballoon":
            return device.word("model") != "none"
        case "audio":
            return device.word("type") != "none"
        case "input":
            return device.word("bus") not in ("", "ps2") or device.word("type") == "tablet"
        case "serial" | "console":
            kind, port = device.value("target", "type"), device.value("target", "port")
            return kind not in ("", "serial", "isa-serial") or port not in ("", "0")
        case "disk":
            return not drives.has_medium(device)
    return False
