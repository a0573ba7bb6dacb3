"""The arguments of `boot`, and domain files."""

import os
import re
import struct
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from uemfs.vm import options, qemu, subset
from uemfs.vm.resources import VmResources
from uemfs.vm.spec import Card, Disk, VmSpec

REPOSITORY = Path(__file__).parents[2]
EXAMPLE = (REPOSITORY / "examples/domain.xml").read_text()
MAC = "52:00:00:00:00:01"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("base.qcow2").write_bytes(b"QFI\xfb")
    Path("disk").write_bytes(b"\xeb")
    Path("disk.xz").write_bytes(b"\xfd7zXZ\0")
    Path("seed").write_bytes(bytes(0x8001) + b"CD001")
    Path("vmlinuz").write_bytes(bytes(0x202) + b"HdrS")
    Path("empty").touch()
    os.mkfifo("pipe")


def share(**variables):
    return VmResources.of({"UEM_MAC": MAC, "UEM_RANK": "1"} | variables)


def from_xml(data, *words, **variables):
    Path("domain").write_bytes(data if isinstance(data, bytes) else data.encode())
    return options.read(["domain", *words], share(**variables))


@pytest.mark.parametrize(
    "data",
    [
        EXAMPLE,
        EXAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
        EXAMPLE.replace("UTF-8", "UTF-16").encode("utf-16"),
        f"\ufeff{EXAMPLE}".encode("utf-16-be"),
        EXAMPLE.replace("UTF-8", "ISO-8859-1").replace("worker", "größe").encode("latin-1"),
        EXAMPLE.replace('"MiB">768', '"k">\n 786432 <!-- kibibytes -->\n'),
        EXAMPLE.replace("<os>", "<metadata><a:b xmlns:a='urn:a' c='d'/></metadata><os>"),
        f"\n  {EXAMPLE}",
        f"ann@lab:~$ virsh dumpxml worker\n{EXAMPLE}\nann@lab:~$ ",
        f"PS C:\\> virsh dumpxml worker\n{EXAMPLE}".replace("\n", "\r\n").encode("utf-16"),
        f"<!--\nWARNING: generated\n-->\n{EXAMPLE.partition('?>')[2]}<!-- end -->",
    ],
    ids=[
        *("plain", "windows", "utf-16", "misdeclared", "latin-1", "spaced", "metadata"),
        *("indented", "prompts", "powershell", "comments"),
    ],
)
def test_the_example(data):
    disks = [Disk(os.path.abspath("base.qcow2"), "qcow2")]
    cards = [Card(mac=MAC, net="user")]
    assert from_xml(data) == VmSpec(disks, ["hd"], board="q35", cards=cards, cpus=1, mem=768 << 20)


def test_what_libvirt_adds_to_a_file_is_passed_over():
    machine = from_xml(Path(__file__).with_name("dumped.xml").read_text())
    assert (machine.board, machine.cards[0].net, machine.mem) == ("q35", "bridge:br0", 768 << 20)
    argv = qemu.arguments(machine, share(), has_kvm=False)
    assert [word for word in argv if "bootindex" in word] == [
        "virtio-blk-pci,drive=disk0,bootindex=2",
        "ide-cd,bus=sata.0,drive=disk1,bootindex=1",
    ]


def overlay(name, backing="", features=0):
    header = struct.pack(">4sIQI52xQ", b"QFI\xfb", 3, 80, len(backing), features)
    Path(name).write_bytes(header + backing.encode())


@pytest.mark.parametrize(
    ("backing", "message"),
    [
        ("nbd://127.0.0.1:1", "is not a file's path"),
        ('json:{"file": {"filename": "disk", "read-only": false}}', "is not a file's path"),
        ("child.vmdk", "'nbd:unix:socket', which is not a file's path"),
        ("split", "has a data file"),
        ("top", "rests on itself"),
        ("pipe", "not a file"),
    ],
)
def test_an_image_rests_only_on_files(backing, message):
    Path("child.vmdk").write_text('version=1\nparentFileNameHint="nbd:unix:socket"\n')
    overlay("split", features=4)
    overlay("middle", backing)
    overlay("top", "middle")
    with pytest.raises((ValueError, OSError), match=message):
        options.read(["top"], share())


def test_options_override_the_file():
    machine = from_xml(EXAMPLE, "NET=none", "bus=scsi", "cdrom=seed", "disk=disk")
    assert machine.cards[0].net == "none"
    assert [(it.format, it.bus, it.is_readonly) for it in machine.disks] == [
        ("qcow2", "scsi", False),
        ("raw", "ide", True),
        ("raw", "scsi", False),
    ]


def test_members_never_share_the_address_in_a_file():
    fixed = EXAMPLE.replace("%{mac}", "52:54:00:aa:bb:cc")

    def addresses(text, **variables):
        argv = qemu.arguments(from_xml(text, **variables), share(), has_kvm=False)
        return re.findall(r"mac=([^,]*)", " ".join(argv))

    assert addresses(fixed) == ["52:54:00:aa:bb:cc"]
    assert addresses(fixed, UEM_SIZE="2") == [MAC]
    assert addresses(fixed.replace(":cc", ":0%{rank}"), UEM_SIZE="2") == ["52:54:00:aa:bb:01"]
    two = fixed.replace("<console", "<interface type='user'/><console")
    assert addresses(two, UEM_SIZE="2") == [MAC, "56:00:00:00:00:01"]


def test_disks_are_in_the_order_of_their_targets():
    second = "<disk><source file='disk'/><target dev='vdb'/></disk>"
    machine = from_xml(EXAMPLE.replace("<devices>", f"<devices>{second}"))
    assert [disk.format for disk in machine.disks] == ["qcow2", "raw"]


def test_memory_is_the_jobs_then_the_files():
    machine = from_xml(EXAMPLE)
    assert share(UEM_MEM=str(4 << 30)).guest_mib(machine) == 4096 - 96 - 32
    assert (share().guest_mib(machine), share().guest_mib(VmSpec())) == (768, 512)


def test_a_kernel_needs_no_disk():
    assert options.read(["vmlinuz"], share()) == VmSpec(kernel=os.path.abspath("vmlinuz"))


def test_there_is_no_network_unless_asked():
    for words, netdevs in (["disk"], 0), (["disk", "net=user"], 1):
        argv = qemu.arguments(options.read(words, share()), share(), has_kvm=False)
        assert "-nodefaults" in argv
        assert argv.count("-netdev") == netdevs


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<devices>", "<devices><shmem/>\n<lease/>", "line 10: <shmem>; line 11: <lease>"),
        ("<os>", "<qemu:commandline/><os>", "line 6: <qemu:commandline>"),
        ("<os>", "<launchSecurity/><os>", "line 6: <launchSecurity>"),
        ("<devices>", "<devices><filesystem/>", "line 10: <filesystem> (a guest gets none of"),
        ("<devices>", "<devices><tpm><backend type='passthrough'/></tpm>", "(use emulator)"),
        ('file="base.qcow2"', 'dev="/dev/sda"', "line 13: <source dev='/dev/sda'> (if each"),
        ("</disk>", "<shareable/></disk>", "line 15: <shareable>"),
        ("</disk>", "<encryption/></disk>", "line 15: <encryption>"),
        ('device="disk"', 'device="floppy"', "line 11: <disk>: a floppy is not supported"),
        ("</interface>", "<filterref/></interface>", "line 19: <filterref>"),
        ('"user"', '"vhostuser"', "line 16: <interface type='vhostuser'> (use user or network"),
        ("<os>", "<cpu><model>max,x=y</model></cpu><os>", "'max,x=y' is not the name of a CPU"),
        ("<os>", "<cpu><feature name='a=b'/></cpu><os>", "'a=b' is not the name of a CPU"),
        ("</domain>", "</domain>\n<domain/>", "line 23: another <domain>"),
        ("</domain>", "</domain>\n<disk/>", "line 23: it holds a <disk>"),
        ("<?xml", "$ virsh dumpxml\n<?xml?", "line 2, column"),
        (">hvm", ">exe", "line 7: 'exe' in <type> (use hvm)"),
        ("<os>", "<os>linux", "line 6: 'linux' in <os>"),
        ("<console", "<tpm/><tpm/><console", "line 20: a second <tpm>"),
        ('"q35"', '"q35,accel=kvm"', "line 7: <type>: machine='q35,accel=kvm' is not supported"),
        ("%{mac}", f"{MAC},netdev=x", "line 16: <interface>: '52:00:00:00:00:01,netdev=x' is not"),
        ('"user"', '"bridge"', "line 16: <interface>: it needs type='user', or"),
        ("768", "0,75", "line 4: <memory>: '0,75' is not a whole number"),
        ("base.qcow2", "absent", "line 11: <disk>: '/"),
        ('<source file="base.qcow2"/>', "", "line 11: <disk>: it needs a <source"),
        ("</os>", "", "line 22, column 3: bad XML: mismatched tag"),
        ("UTF-8", "klingon", "line 1: unknown encoding"),
        ("<domain ", "<!DOCTYPE d [<!ENTITY e SYSTEM 'disk'>]><domain ", "line 2: <!DOCTYPE>"),
        ("<os>", "<a>" * 99, "line 6: elements are nested more than 32 deep"),
        pytest.param("<os>", " " * (1 << 20), "larger than 1 MiB", id="large"),
        ("domain", "network", "it holds a <network>, and no libvirt <domain>"),
    ],
)
def test_a_file_is_refused_by_name_and_line(old, new, message):
    with pytest.raises((ValueError, OSError)) as refusal:
        from_xml(EXAMPLE.replace(old, new))
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("disk.xz", "compressed with xz"),
        ("empty", "is empty"),
        ("pipe", "not a file"),
        (".", "not a file"),
        ("disk mem=4G", "as in mem=4G/clone"),
        ("disk cpu=4", "as in cpus=4/clone"),
        ("disk quiet", "'quiet' is no option"),
        ("disk net=user,smb=/", "net=: 'user,smb=/' is not none, user or bridge:NAME"),
        ("disk net=bridge:a,helper=b", "is not none, user or bridge:NAME"),
        ("disk mac=01:00:00:00:00:00", "is not a card's address"),
        ("disk net=user forward=1:70000", "like 2222:22"),
        ("disk forward=2222:22", "forward= needs net=user"),
        ("disk format=raw,snapshot=off", "is not one of raw, qcow2"),
        ("disk append=quiet", "needs a kernel"),
        ("disk disk=vmlinuz", "is no disk image"),
    ],
)
def test_bad_arguments(words, message):
    with pytest.raises((ValueError, OSError)) as refusal:
        options.read(words.split(), share())
    assert message in str(refusal.value)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.integers(0, len(EXAMPLE)), st.integers(0, 12), st.binary(max_size=3))
def test_a_damaged_file_is_read_or_refused_by_name(start, length, patch):
    data = EXAMPLE.encode()
    Path("damaged.xml").write_bytes(data[:start] + patch + data[start + length :])
    try:
        assert options.read(["damaged.xml"], share()).disks
    except (ValueError, OSError) as error:
        assert "damaged.xml" in str(error)


def test_the_manual_names_all_that_is_understood():
    page = (REPOSITORY / "docs/reference/boot.md").read_text()
    paths = (*subset.ELEMENTS, *subset.PASSED_OVER, *subset.LEFT_OUT)
    names = {path.rpartition("/")[2] for path in paths}
    assert not [name for name in names if f"`<{name}" not in page]
    assert not [key for key in options.KEYS if f"`{key}=" not in page]


def test_doubled_braces_leave_a_placeholder_as_text():
    with pytest.raises(ValueError, match=r"'%\{mac\}' is not"):
        from_xml(EXAMPLE.replace("%{mac}", "%{{mac}}"))
