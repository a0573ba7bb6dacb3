"""Profiles, and what is read through them from trees of /sys and /proc."""

import tomllib

import pytest

from tests.systems.machines import MCOS, Machines
from uemfs.daemon import config
from uemfs.node.systems import profiles
from uemfs.node.systems.sysroot import Sysroot, cpu_ids, cpu_list
from uemfs.node.systems.system import System


@pytest.fixture
def machines(tmp_path, monkeypatch):
    machines = Machines(tmp_path)
    monkeypatch.setenv("PATH", machines.path)
    return machines


def system_at(root, text=""):
    given = {name: profiles.parse(name, table) for name, table in tomllib.loads(text).items()}
    return System(profiles.known(given), None, Sysroot(root, root.name), (0, 1))


def test_mos_with_no_partition_is_linux(machines):
    system = system_at(machines.mos("n", ""))
    assert (system.setup.name, system.setup.info["launcher"], system.cpus) == (
        "linux",
        "none",
        (0, 1),
    )


def test_mckernel_counts_only_once_it_has_booted(machines):
    root = machines.mckernel("n", "0-63")
    assert system_at(root).setup.info["lwkcpus"] == "64"
    (root / MCOS / "setup_complete").unlink()
    assert system_at(root).setup.name == "linux"


def test_linux_shows_its_own_parameters(machines):
    line = 'nohz-full=1 quiet nohz_full="2-7" xisolcpus=3 -- isolcpus=4\n'
    info = system_at(machines.linux("n", {"proc/cmdline": line})).setup.info
    assert (info["thp"], info["nohz_full"], "isolcpus" in info) == ("madvise", "2-7", False)


def test_a_profile_reads_files_the_command_line_and_commands(machines):
    text = """
        [Kitten]
        DETECT = { cmdline = "kitten" }
        partition = "cores"
        launcher = "yod --share %{share}"
        [Kitten.parameters]
        cores = { cmdline = "kitten.cores", take = "count" }
        pages = { file = "/proc/meminfo", pattern = '^HugePages_Total: +(\\d+)' }
        home = { command = "sh -c 'echo $UEM_NODE'" }
        absent = { command = ["false"], default = 7 }
    """
    files = {
        "proc/cmdline": "kitten kitten.cores=4-6",
        "proc/meminfo": "A: 1\nHugePages_Total:  9\n",
    }
    setup = system_at(machines.linux("n", files), text).setup
    assert setup.parameters == {"cores": "3", "pages": "9", "home": "n", "absent": "7"}
    assert (setup.info["os"], setup.totals) == ("kitten", {"cpus": 3})
    assert setup.wrapper([4], 3, 0, 3) == (f"{machines.directory}/bin/yod", "--share", "1/3")


def test_a_built_in_profile_is_changed_key_by_key(machines):
    text = (
        'mos.parameters.lwkmem = { command = "echo lwkmem=9G" }\nmos.launcher = "yod -R %{share}"'
    )
    setup = system_at(machines.mos("n", "4-7"), text).setup
    assert setup.parameters == {"lwkcpus": "4", "lwkmem": "9G"}
    assert setup.wrapper([4, 5], 4, 0, 2)[1:] == ("-R", "2/4")


@pytest.mark.parametrize("listed", ["7-4", "a", "1-99999", "1;2"])
def test_a_partition_that_cannot_be_read_is_a_fault(machines, listed):
    assert "is not a list of CPUs" in system_at(machines.mos("n", listed)).setup.fault


def test_a_missing_launcher_is_a_fault(machines):
    (machines.directory / "bin/yod").unlink()
    assert "launcher yod is not in" in system_at(machines.mos("n", "4-7")).setup.fault


def test_a_change_leaves_linux_a_cpu(machines):
    with pytest.raises(OSError, match="Linux must keep one"):
        system_at(machines.mos("n", "4-7")).change("lwkcpus", "32")
    assert machines.calls("n") == []


def test_cpu_lists_read_back():
    assert cpu_list(cpu_ids("1-19,41-59,60,62\n")) == "1-19,41-60,62"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (
            "[systems.x]\nlanucher = 'a'",
            "3: unknown key 'systems.x.lanucher'; did you mean launcher",
        ),
        ("[systems.x]\nlauncher = 'a %{cpu}'", "%{cpu} is unknown; choose from cpus"),
        ('[systems.x]\nlauncher = "a \'b"', "No closing quotation"),
        ("[systems.x]\ndetect = '/sys/x'", ":3: 'systems.x.detect': expected a table"),
        ("[systems.x]\ndetect = { file = 'a', exists = 'b' }", "give one of file"),
        ("[systems.x]\ndetect = { file = 'a', pattern = '(' }", "no regular expression"),
        ("[systems.x]\npartition = 'cores'", ":2: 'systems.x': partition must name a parameter"),
        ("[systems.x.parameters.cpus]\nfile = 'a'", "belongs to the system"),
        ("[systems.x.parameters.p]\nfile = 'a'\nallow = [1]", "allow needs set"),
        ("[systems.mos.parameters.lwkcpus]\nallow = [0]", "cannot have the value '0'"),
        ("systems.x = 3", "expected a table"),
        ("os_profile = 'plan9'", "choose from mos, mckernel, linux"),
        ("sysroot = 'nowhere'", "is not a directory"),
        ("noise_interval = 10", "is ambiguous"),
    ],
)
def test_a_bad_profile_is_refused_with_its_line(tmp_path, text, complaint):
    (path := tmp_path / "node.toml").write_text(f"socket = '/tmp/s'\n{text}")
    with pytest.raises(OSError, match=r"node\.toml:[23]: ") as raised:
        config.load(path, "node")
    assert complaint in str(raised.value)
