"""How a machine starts and ends, with a guest of 512 bytes."""

import errno
import os
import shlex
import subprocess
import sys

import psutil
import pytest

from harness.cluster import finish
from harness.needs import need_program
from harness.waiting import eventually
from uemfs.vm import kvm, qemu


def boot(*words, keys="q", **options):
    """Run the program without a cluster, and answer each prompt with a key."""
    argv = [sys.executable, "-I", "-m", "uemfs.vm", *map(str, words)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(argv, text=True, **pipes, **options) as child:
        for key in keys:
            assert child.stdout.read(1) == ">", child.stderr.read()
            child.stdin.write(key)
            child.stdin.flush()
        done = finish(child, status=None)
    return done.returncode, done.stdout + done.stderr


def test_a_reboot_goes_on_unless_told_to_end(tiny):
    assert boot(tiny, keys="rq") == (0, "")
    assert boot(tiny, "reboot=off", keys="r") == (0, "")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qcow2", "bus=sata card=e1000"),
        ("vmdk", "bus=ide card=rtl8139"),
        ("vdi", "bus=scsi card=e1000e"),
        ("vhdx", "bus=ide board=q35"),
        ("vpc", "accel=tcg"),
    ],
)
def test_formats_and_devices(tiny, kind, options):
    image = tiny.with_name("image")
    backed = ("-B", tiny.name, "-F", "raw") * (kind == "qcow2")
    convert = need_program("qemu-img"), "convert", "-O", kind, *backed
    subprocess.run([*convert, tiny, image], check=True)
    assert boot(image, *options.split()) == (0, "")


def test_a_name_is_neither_options_nor_an_address(tiny):
    name = "-nbd:x,snapshot=off,,if=none é\udcff"
    tiny.rename(tiny.with_name(name))
    assert boot(name, cwd=tiny.parent) == (0, "")


def test_a_panic_fails_the_job(tiny):
    assert boot(tiny, keys="p") == (1, "boot: the guest's kernel panicked\n")


def test_a_disk_that_does_not_boot_ends_the_job(tiny):
    tiny.write_bytes(bytes(4096))
    status, text = boot(tiny, keys="")
    assert (status, text.startswith("boot: no disk is bootable")) == (126, True)


@pytest.mark.parametrize("ending", ["signal KILL", "release"])
def test_no_ending_leaves_a_process_or_a_disk(cluster, tiny, tmp_path, ending):
    (scratch := tmp_path / "scratch").mkdir()
    job = cluster.start(f"env TMPDIR={scratch}", f"boot {tiny}")
    eventually(lambda: cluster.read(f"proc/{job}/log/stdout") == ">")
    (guest,) = (it for it in psutil.process_iter(["cmdline"]) if f"file={tiny}" in str(it.info))
    files = [os.readlink(entry) for entry in os.scandir(f"/proc/{guest.pid}/fd")]
    (overlay,) = (name for name in files if name.startswith(str(scratch)))
    assert overlay.endswith(" (deleted)")
    assert [it.mode for it in guest.open_files() if it.path == str(tiny)] == ["r"]
    cluster.write(f"proc/{job}/ctl", f"{ending}\n")
    if ending != "release":
        assert cluster.wait(job) == 137
    eventually(lambda: not guest.is_running())
    assert not list(scratch.iterdir())


@pytest.mark.parametrize(
    ("words", "on", "status", "reason"),
    [
        ("absent.img", "", 127, "absent.img': No such file or directory"),
        ("tiny.img", "mem=100M", 126, "100M of memory leaves too little for a guest"),
        ("tiny.img format=qcow2", "", 126, "Image is not in qcow2 format"),
        ("bad.xml", "", 126, "'bad.xml': not supported: line 2: <hostdev>"),
    ],
)
def test_a_refusal_is_the_reason(cluster, tiny, words, on, status, reason):
    tiny.with_name("bad.xml").write_text("<domain>\n<devices><hostdev/></devices></domain>")
    job = cluster.start(f"dir {shlex.quote(str(tiny.parent))}", on=on)
    try:
        cluster.write(f"proc/{job}/ctl", f"boot {words}\n")
    except OSError as error:  # on a slow machine the write has returned by then
        assert error.errno == (errno.ENOENT if status == 127 else errno.EINVAL)
        assert reason in error.strerror
    assert cluster.wait(job) == status
    assert reason in cluster.info(f"proc/{job}")["reason"]


def test_the_trial_tells_a_guest_that_runs_from_one_that_does_not(tiny):
    assert kvm.passes_trial(qemu.find(), "tcg", timeout_s=60)
    assert not kvm.passes_trial(qemu.find(), "none")
    assert not kvm.passes_trial(qemu.find(), "tcg", timeout_s=0.001)


def test_kvm_needs_more_than_its_device(tmp_path, monkeypatch):
    """With stand-ins for the device, the processor and QEMU."""
    monkeypatch.setattr(kvm, "DEVICE", os.devnull)
    monkeypatch.setattr(kvm, "CPU_INFO", tmp_path / "cpuinfo")
    kvm.CPU_INFO.write_text("flags : fpu vmx sse\n")
    assert kvm.is_chosen("auto", "true")
    assert not kvm.is_chosen("tcg", "true")
    assert not kvm.is_chosen("auto", "false")
    with pytest.raises(OSError, match="a trial guest did not run"):
        kvm.is_chosen("kvm", "false")
    kvm.CPU_INFO.write_text("flags : fpu sse\n")
    assert not kvm.is_chosen("auto", "true")
