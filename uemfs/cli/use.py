"""What a job has used, against what it asked for."""

import time

from uemfs.model.units import format_size


def use_against_request(info: dict[str, str]) -> str:
    """Such as `used 3.9 of 4 CPUs, 1.2G of 8G memory, 0:41:07 of 2:00:00`; empty if unmeasured."""
    has_ended, nodes = bool(info.get("ended")), int(info.get("num") or 1)
    if not info.get("started") or not int(info.get("mem_peak" if has_ended else "mem_used") or 0):
        return ""
    run_s = max(float(info["ended"] or time.time()) - float(info["started"]), 0.001)
    cpus, mem = int(info["cpus"]) * nodes, int(info["mem"])
    if has_ended:
        busy = float(info.get("parallelism") or 0) * nodes
        busy += float(info.get("inner_cpu_seconds") or 0) / run_s
        used = int(info["mem_peak"])
    else:
        busy, used, mem = float(info["cpus_used"]), int(info["mem_used"]), mem * nodes
    parts = (
        f"{busy:.1f} of {cpus} CPU{'s' * (cpus > 1)}",
        f"{format_size(used)}{f' of {format_size(mem)}' if mem else ''} memory"
        + " on the fullest node" * (has_ended and nodes > 1),
        _clock(run_s) + (f" of {_clock(float(info['time']))}" if info["time"] else ""),
    )
    return f"{'used' if has_ended else 'using'} {', '.join(parts)}"


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
