"""The guest's CPU, as far as this node's QEMU can give what is asked for."""

import errno
import json
import re
import subprocess
from collections.abc import Iterator
from typing import Any

from uemfs.vm import qemu
from uemfs.vm.spec import Processor

# A program may need these. Only the kernel uses the others, and it checks first.
_INSTRUCTIONS = re.compile(
    r"avx|amx|s?sse|fma|f16c|bmi|v?aes|v?pclmul|sha|gfni|adx|abm|popcnt|movbe|rdrand|rdseed|lm$"
)
_REMEDY = "cpu=max gives the guest all that the node has"


def drop_missing_features(cpu: Processor, program: str, has_kvm: bool) -> Iterator[str]:
    """Drops the features that the node lacks, and yields a note of them."""
    if cpu.model == "max" and not cpu.features:
        return
    offered, modelled = _expand(program, has_kvm, cpu.model)
    enabled = [name for name, value in modelled.items() if value is True]
    wanted = {name: True for name in enabled if "_" not in name and "." not in name}
    wanted = (wanted if cpu.model != "max" else {}) | cpu.features
    lacking = sorted(name for name, is_on in wanted.items() if is_on and not offered.get(name))
    where = "this node" if has_kvm else "this node's emulator"
    if needed := [name for name in lacking if name in cpu.required and _INSTRUCTIONS.match(name)]:
        raise ValueError(f"the CPU must have {', '.join(needed)}, which {where} lacks; {_REMEDY}")
    cpu.features = {name: it for name, it in cpu.features.items() if name in offered}
    if lacking:
        yield f"the guest's CPU is without {', '.join(lacking)}, which {where} lacks"


def _expand(program: str, has_kvm: bool, model: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The features that the node can give, and those of the model."""
    commands = (
        {"execute": "qmp_capabilities"},
        _query("offered", "full", {"name": "max", "props": {"migratable": False}}),
        _query("modelled", "static", {"name": model}),
        {"execute": "quit"},
    )
    argv = [program, *qemu.BARE, "-machine", "none", *qemu.accelerator(has_kvm), "-qmp", "stdio"]
    lines = "\n".join(map(json.dumps, commands))
    done = subprocess.run(argv, input=lines, capture_output=True, text=True, errors="replace")
    replies = {it.get("id"): it.get("return") for it in map(json.loads, done.stdout.splitlines())}
    if not replies.get("offered"):
        raise OSError(errno.EIO, f"QEMU did not list its CPU's features: {done.stderr.strip()}")
    if not replies.get("modelled"):
        raise ValueError(f"this node's QEMU has no CPU named {model!r}; {_REMEDY}")
    return replies["offered"]["model"]["props"], replies["modelled"]["model"]["props"]


def _query(name: str, depth: str, model: dict[str, Any]) -> dict[str, Any]:
    arguments = {"type": depth, "model": model}
    return {"execute": "query-cpu-model-expansion", "arguments": arguments, "id": name}
