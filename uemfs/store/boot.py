"""Telling whether the machine has restarted, and so may have lost what was not synced."""

from pathlib import Path


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
