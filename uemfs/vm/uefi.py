"""Finding UEFI firmware on the node, by the descriptors of QEMU's docs/interop/firmware.json."""

import errno
import json
import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from uemfs.vm import images
from uemfs.vm.spec import Uefi, VmSpec

DIRECTORIES = ("/usr/share/qemu/firmware", "/etc/qemu/firmware")

_BOARDS = {"pc": "pc-i440fx-", "q35": "pc-q35-"}  # descriptors add a star for the version
_PACKAGED = re.compile(r"/usr/share/.*(ovmf|edk2)", re.IGNORECASE)


class _Firmware(NamedTuple):
    code: str
    template: str
    features: list[str]


def load(machine: VmSpec, wanted: Uefi) -> None:
    """Fills the machine's flash. Like its disks, the variables are written only to a copy."""
    builds = list(_builds(machine.board))
    is_elsewhere = _PACKAGED.match(wanted.code) and not os.path.exists(wanted.code)
    if wanted.code and not is_elsewhere:
        code = images.readable(wanted.code)
        same_code = [it for it in builds if os.path.samefile(it.code, code)]
        beside = Path(code).with_name(Path(code).name.replace("CODE", "VARS"))
        templates = [wanted.template, *(it.template for it in same_code), str(beside)]
        template = next((it for it in templates if it != code and os.path.exists(it)), "")
        machine.has_smm = wanted.features.get("requires-smm", False) or any(
            "requires-smm" in it.features for it in same_code
        )
        variables = wanted.variables if os.access(wanted.variables, os.R_OK) else template
    else:
        code, template, features = _choose(builds, wanted, machine.board)
        machine.has_smm = "requires-smm" in features
        if is_elsewhere:
            machine.notes.append(f"this node has no {wanted.code!r}; the firmware is {code!r}")
        # Another build's variables have another size.
        fits = os.access(wanted.variables, os.R_OK) and (
            os.path.getsize(wanted.variables) == os.path.getsize(template)
        )
        variables = wanted.variables if fits else template
    if wanted.variables and variables != wanted.variables:
        machine.notes.append(
            f"{wanted.variables!r} cannot be used here; UEFI's variables start anew"
        )
    paths = [code] if wanted.is_stateless or not variables else [code, variables]
    machine.flash = [images.disk_at(images.readable(path)) for path in paths]
    machine.flash[0].is_readonly = True


def _choose(builds: list[_Firmware], wanted: Uefi, board: str) -> _Firmware:
    for build in builds:
        if all((name in build.features) == is_on for name, is_on in wanted.features.items()):
            return build
    needs = "".join(
        f", {'with' if it else 'without'} {name}" for name, it in wanted.features.items()
    )
    remedy = "install ovmf or edk2-ovmf there, or name a file with firmware="
    raise OSError(errno.ENOENT, f"this node has no UEFI firmware for {board}{needs}; {remedy}")


def _builds(board: str) -> Iterator[_Firmware]:
    """In order of preference. A later directory's file replaces one of the same name."""
    paths = {path.name: path for it in DIRECTORIES for path in Path(it).glob("*.json")}
    for _, path in sorted(paths.items()):
        try:
            descriptor = json.loads(path.read_bytes())
            files = (descriptor["mapping"][it] for it in ("executable", "nvram-template"))
            code, template = (file["filename"] for file in files)
            fits = "uefi" in descriptor["interface-types"] and any(
                target["architecture"] == "x86_64" and fnmatchcase(_BOARDS[board], pattern)
                for target in descriptor["targets"]
                for pattern in target["machines"]
            )
        except (OSError, ValueError, KeyError):
            continue  # masked by an empty file, or not for flash
        if fits and os.path.exists(code) and os.path.exists(template):
            yield _Firmware(code, template, descriptor.get("features", []))
