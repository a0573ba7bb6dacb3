"""Shell scripts run as root on a real Linux kernel, in a QEMU guest (see guest.sh).

The `run` functions return a CompletedProcess whose `stdout` has both of the script's streams.
The first run on a machine fetches a kernel, so give such a test a long timeout.
"""

import platform
import subprocess
from pathlib import Path

from harness.needs import need, need_program, need_qemu

RUNNER = Path(__file__).with_name("guest.sh")
PROGRAMS = ("busybox", "cpio", "modprobe", "depmod", "xz")
GUEST_FAILED = (124, 125)
HUNG_AFTER_S = 480  # without KVM, on a busy machine, a sound run can take three minutes


def run_on_kernel_mount(script, socket, version="9p2000.L", options="", programs=()):
    """Run under busybox, with the 9P server at `socket` mounted on /mnt by the kernel's client.

    Each of `programs` is copied from the host to /host/NAME.
    """
    arguments = ["-s", str(socket), "-V", version, "-o", options]
    for program in programs:
        arguments += ["-x", program]
    return _run(script, arguments)


def run_in_host_root(script, cpus=2, memory_mib=1024):
    """Run with cgroup v2 alone, in the current directory of a throwaway copy of the host's root."""
    return _run(script, ["-r", "-c", str(cpus), "-m", str(memory_mib)])


def run_under_systemd(script, cgroups="v2"):
    """Like `run_in_host_root`, as a service of the host's systemd, which is process 1."""
    need_program("systemctl")
    return _run(script, ["-i", cgroups, "-c", "2", "-m", "1024"])


def kernel():
    """The path of the guests' kernel. Its modules are in ../lib/modules."""
    return Path(_run("", ["-k"]).stdout.strip())


def _run(script, arguments):
    need(platform.machine() == "x86_64", "an x86_64 machine")
    need_qemu()
    for program in PROGRAMS:
        need_program(program)
    command = [RUNNER, *arguments, "-t", str(HUNG_AFTER_S), "-"]
    done = subprocess.run(command, input=script, capture_output=True, text=True, errors="replace")
    assert not (done.returncode in GUEST_FAILED and done.stderr), done.stderr + done.stdout
    return done
