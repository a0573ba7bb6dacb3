"""Whether KVM works here. In a cloud's machine /dev/kvm may open, and then run no guest."""

import errno
import os
import re
import subprocess
from pathlib import Path

from uemfs.vm import qemu

TRIAL_S = 5.0  # where KVM works, it takes a fraction of a second
DEVICE = "/dev/kvm"
CPU_INFO = Path("/proc/cpuinfo")


def is_chosen(accel: str, program: str) -> bool:
    if accel == "tcg":
        return False
    cause = _obstacle(program)
    if cause and accel == "kvm":
        raise OSError(errno.ENODEV, f"accel=kvm: {cause}")
    return not cause


def passes_trial(program: str, accelerator: str, timeout_s: float = TRIAL_S) -> bool:
    """The firmware of a machine with no disk must get as far as giving up."""
    argv = [program, *qemu.BARE, "-accel", accelerator, "-cpu", "max", "-m", "16"]
    argv += ["-no-reboot", "-boot", "reboot-timeout=0"]
    try:
        trial = subprocess.run(argv, input=b"", capture_output=True, timeout=timeout_s)
    except subprocess.TimeoutExpired:
        return False
    return trial.returncode == 0


def _obstacle(program: str) -> str:
    if not os.access(DEVICE, os.R_OK | os.W_OK):
        return f"{DEVICE} is missing on this node, or closed to you"
    # Without these, a KVM such as PVM runs only kernels that were built for it.
    if not re.search(r"^flags\b.*\b(vmx|svm)\b", CPU_INFO.read_text(), re.MULTILINE):
        return "this node's processor has no x86 virtualisation"
    if not passes_trial(program, "kvm"):
        return f"{DEVICE} opens, but a trial guest did not run"
    return ""
