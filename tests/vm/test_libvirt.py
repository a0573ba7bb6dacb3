"""Domain files as virt-install and virsh write them, under a real QEMU."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from harness.needs import need, need_program
from tests.vm.test_running import boot
from uemfs.vm import options, qemu, uefi
from uemfs.vm.resources import VmResources

DESKTOP = Path(__file__).with_name("desktop.xml").read_text()
DISK = "<disk><source file='tiny.img'/><target dev='vda'/></disk>"

# A UEFI application's code: out 0x3f8, '>'; then ACPI's S5 at q35's port.
_POWER_OFF = bytes.fromhex("66baf803 b03e ee 66ba0406 66b80020 66ef ebfe")


@pytest.fixture(autouse=True)
def _beside_the_image(tiny, monkeypatch):
    monkeypatch.chdir(tiny.parent)


def save(text):
    Path("vm.xml").write_text(text)
    return "vm.xml"


def domain(head="", devices=DISK):
    return save(f"<domain><memory>131072</memory>{head}<devices>{devices}</devices></domain>")


def command(*words, cpus=1):
    share = VmResources.of({"UEM_CPUS": str(cpus)})
    return qemu.arguments(options.read(list(words), share), share, has_kvm=False)


def test_a_desktop_boots_and_is_told_what_it_lacks():
    status, text = boot(save(DESKTOP))
    assert status == 0
    assert text.splitlines() == [
        "boot: left out: <hyperv> (line 19), <disk> (line 36), <channel> (line 44),"
        " <input> (line 48), <tpm> (line 50), <graphics> (line 51), <sound> (line 52),"
        " <redirdev> (line 54), <watchdog> (line 55), <memballoon> (line 56)",
        "boot: line 43: <serial> leads to the job's stdin and stdout instead",
        "boot: the guest's CPU is without a-later-mitigation, which this node's emulator lacks",
    ]
    assert sorted(it.name for it in Path().iterdir()) == ["tiny.img", "vm.xml"]


def test_what_the_guest_can_see_reaches_qemu_as_text():
    argv = command(save(DESKTOP))
    assert {
        "Nehalem,pclmuldq=on,a-later-mitigation=on,lahf_lm=off,check=off",
        "1,sockets=1,dies=1,cores=1,threads=1",
        "type=1,serial=ds=nocloud;s=a,,file=b",
        "type=11,value=one",
        "name=opt/org.example/note,string=a,,file=b",
        "virtio-blk-pci,drive=disk0,bootindex=1,serial=root,,drive=x",
        "user,id=net0,net=10.0.2.0/24",
        "virtio-rng-pci",
        "VGA,vgamem_mb=4",
    } <= set(argv)
    assert not re.search("hwrng|console.log|agent.sock|5900|br9|virbr0", " ".join(argv))
    assert "sockets" not in " ".join(command("vm.xml", cpus=3))


@pytest.mark.parametrize(
    ("cpu", "cause"),
    [
        ("<model>Pentium9</model>", "has no CPU named 'Pentium9'"),
        ("<model>qemu64</model><feature name='avx512f'/>", "the CPU must have avx512f"),
    ],
)
def test_a_cpu_that_cannot_be_had_is_refused_with_a_remedy_that_works(cpu, cause):
    status, text = boot(domain(f"<cpu>{cpu}</cpu>"), "accel=tcg", keys="")
    assert (status, cause in text, "cpu=max" in text) == (126, True, True)
    assert boot("vm.xml", "cpu=max") == (0, "")


@pytest.mark.parametrize("source", ["'bridge'><source bridge=", "'network'><source network="])
def test_a_network_that_the_node_lacks_is_left_out_unless_it_is_needed(source):
    card = f"<interface type={source}'lab9'/></interface>"
    status, text = boot(domain("", DISK + card * 2))
    assert status == 0 and len(re.findall("'lab9'.*unplugged.*net=user", text)) == 2
    assert boot("vm.xml", "net=user") == (0, "")
    chosen = boot("vm.xml", "net=bridge:lab9", keys="")
    diskless = boot(domain("<os><boot dev='network'/></os>", card), keys="")
    for status, text in chosen, diskless:
        assert (status, "'lab9'" in text, "net=user" in text) == (126, True, True)


def test_of_virt_installs_two_domains_the_first_boots():
    first = (
        f"<domain><name>a</name><on_reboot>destroy</on_reboot><devices>{DISK}</devices></domain>"
    )
    status, text = boot(save(f"{first}\n<domain><name>a</name></domain>\n"), keys="r")
    assert (status, "that of line 2 is for the guest's later starts" in text) == (0, True)


@pytest.mark.parametrize(
    ("kinds", "order"),
    [
        ("", "vda vdb hda cd"),
        ("fd cdrom hd", "cd vda vdb hda"),
        ("network cdrom", "card cd vda vdb hda"),
        ("hd network", "vda vdb hda card cd"),
    ],
)
def test_the_boot_order_is_libvirts(kinds, order):
    drive = (
        "<disk device='{}'><source file='tiny.img'/><target dev='{}'/><serial>{}</serial></disk>"
    )
    drives = [drive.format("disk", name, name) for name in ("vdb", "hda", "vda")]
    system = "".join(f"<boot dev='{kind}'/>" for kind in kinds.split())
    argv = command(
        domain(f"<os>{system}</os>", "".join(drives) + drive.format("cdrom", "hdc", "cd"))
    )
    found = re.findall(r"bootindex=(\d)(?:,serial=(\w+))?", " ".join(argv))
    assert [name or "card" for _, name in sorted(found)] == order.split()


def test_a_backing_store_that_the_image_does_not_name_is_not_opened():
    store = "<backingStore type='file'><source file='other.img'/></backingStore></disk>"
    note = "boot: 'tiny.img' names no backing file, so the <backingStore> is not used\n"
    assert boot(domain("", DISK.replace("</disk>", store))) == (0, note)


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Stand-ins for a distribution's firmware, the preferred first."""
    monkeypatch.setattr(uefi, "DIRECTORIES", [tmp_path])
    Path("0-masked.json").touch()
    for name, machines, features in (
        ("1-secure", ["pc-q35-*"], ["secure-boot", "enrolled-keys", "requires-smm"]),
        ("2-plain", ["pc-i440fx-*", "pc-q35-*"], []),
    ):
        files = {"executable": f"{name}.code", "nvram-template": f"{name}.vars"}
        for file in files.values():
            Path(file).write_bytes(bytes(4096))
        descriptor = {
            "interface-types": ["uefi"],
            "mapping": {key: {"filename": str(tmp_path / it)} for key, it in files.items()},
            "targets": [{"architecture": "x86_64", "machines": machines}],
            "features": features,
        }
        Path(f"{name}.json").write_text(json.dumps(descriptor))
    Path("own.vars").write_bytes(bytes(4096))


_FLASH = "<loader type='pflash'>{}</loader><nvram>{}</nvram>"


@pytest.mark.parametrize(
    ("board", "system", "files"),
    [
        ("q35", "", "1-secure.code 1-secure.vars"),
        ("pc", "", "2-plain.code 2-plain.vars"),
        (
            "q35",
            "<firmware><feature name='secure-boot' enabled='no'/></firmware>",
            "2-plain.code 2-plain.vars",
        ),
        ("q35", _FLASH.format("2-plain.code", "own.vars"), "2-plain.code own.vars"),
        ("q35", _FLASH.format("1-secure.code", "absent"), "1-secure.code 1-secure.vars"),
        ("pc", _FLASH.format("/usr/share/edk2/absent.fd", "tiny.img"), "2-plain.code 2-plain.vars"),
    ],
)
def test_the_choice_of_firmware(builds, board, system, files):
    argv = command(domain(f"<os firmware='efi'><type machine='{board}'/>{system}</os>"))
    flash = re.findall(r"if=pflash,(\w+)=on\S*/(\S+)", " ".join(argv))
    assert flash == list(zip(("readonly", "snapshot"), files.split(), strict=True))
    assert (f"{board},smm=on" in argv) == ("secure" in files)


def test_firmware_that_the_node_lacks_is_refused(builds):
    with pytest.raises(OSError, match="no UEFI firmware for pc, with requires-smm; install ovmf"):
        command(domain("<os firmware='efi'><loader secure='yes'/></os>"))
    assert "-bios" in command("vm.xml", "firmware=own.vars")


def test_a_uefi_guest_runs():
    need(any(Path(uefi.DIRECTORIES[0]).glob("*.json")), "the package ovmf")
    Path("code").write_bytes(_POWER_OFF)
    Path("start.s").write_text('.globl start\nstart: .incbin "code"\n')
    Path("uefi.img").write_bytes(bytes(2 << 20))
    Path("EFI/BOOT").mkdir(parents=True)
    for line in (
        "as start.s -o start.o",
        "ld -m i386pep --subsystem 10 -s -e start start.o -o EFI/BOOT/BOOTX64.EFI",
        "mformat -i uefi.img -T 4096 -h 2 -s 32 ::",
        "mcopy -s -i uefi.img EFI ::",
    ):
        program, *arguments = line.split()
        subprocess.run([need_program(program), *arguments], check=True)
    keys = "<firmware><feature name='enrolled-keys' enabled='no'/></firmware>"
    system = f"<os firmware='efi'><type machine='q35'/>{keys}</os>"
    status, text = boot(domain(system, DISK.replace("tiny", "uefi")), keys="")
    assert (status, text[-1:]) == (0, ">")
