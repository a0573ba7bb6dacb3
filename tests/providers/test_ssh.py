"""A real sshd on each of two hosts, and a user without root on a third."""

import pwd
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from harness import unprivileged
from harness.namespaces import Network
from harness.needs import need_program
from harness.unprivileged import USER
from harness.unprivileged_cluster import UnprivilegedCluster, assert_keys_are_private
from harness.waiting import eventually


class Lab:
    """n01 and n02 answer. n03 is a host with no sshd."""

    def __init__(self, network, path):
        self.caller, *self.hosts = (network.add_host() for _ in range(4))
        self.config = path / "ssh_config"
        for key in "host", "user":
            subprocess.run(["ssh-keygen", "-qN", "", "-ted25519", "-f", path / key], check=True)
        names = (f"Host n0{n}\n HostName {it.ip}\n" for n, it in enumerate(self.hosts, 1))
        self.config.write_text(
            f"IdentityFile {path}/user\nUserKnownHostsFile {path}/known\nHostKeyAlias lab\n"
            f"KexAlgorithms curve25519-sha256\n{''.join(names)}"
        )
        (path / "known").write_text(f"lab {(path / 'host.pub').read_text()}")
        (path / "sshd_config").write_text(
            f"HostKey {path}/host\nAuthorizedKeysFile {path}/user.pub\nStrictModes no\n"
            "PidFile none\nUsePAM no\nPasswordAuthentication no\n"
        )
        user = pwd.getpwnam(USER)
        others = (it for it in Path("/etc/passwd").read_text().splitlines(True))
        (path / "passwd").write_text(
            f"{USER}:*:{user.pw_uid}:{user.pw_gid}::/:/bin/sh\n"
            + "".join(it for it in others if not it.startswith(f"{USER}:"))
        )
        shutil.chown(path / "user", USER)
        # Each has its own processes, which end with it, and its own idea of the user's shell.
        private = "unshare", "--pid", "--mount-proc", "--kill-child", "tini", "--", "sh", "-ec"
        script = (
            f"{unprivileged.exposing_script()}mount --bind {path}/passwd /etc/passwd\n"
            f"mount -t tmpfs none /run; mkdir /run/sshd\n"
            f"exec {need_program('sshd')} -D -e -f {path}/sshd_config 2>> {path}/log"
        )
        self.servers = [host.popen([*private, script]) for host in self.hosts[:2]]
        eventually(lambda: (path / "log").read_text().count("on 0.0.0.0 port 22") == 2)

    def prefix(self):
        script = (
            f'{unprivileged.exposing_script()}exec {shlex.join(unprivileged.dropping_root())} "$@"'
        )
        return self.caller.command(["unshare", "--mount", "sh", "-ec", script, "sh"])

    def site(self, hosts, *words):
        site = UnprivilegedCluster(self.prefix(), "--set=lost_after=2s", "--ssh", hosts, *words)
        site.options += f"scratch={site.scratch}", "-F", self.config
        return site

    def processes(self, server=None):
        """The user's, on the hosts."""
        servers = self.servers if server is None else [self.servers[server]]
        everything = (it for top in servers for it in psutil.Process(top.pid).children(True))
        return [it for it in everything if it.is_running() and it.username() == USER]


@pytest.fixture(scope="module")
def lab():
    for program in "ssh", "ssh-keygen", "sshd", "tini":
        need_program(program)
    with Network() as network, tempfile.TemporaryDirectory(dir="/tmp") as name:
        Path(name).chmod(0o755)
        yield Lab(network, Path(name))


def test_hosts_become_nodes_and_down_leaves_nothing_on_them(lab):
    with lab.site("n[01-03]", "cpus=3", "tags=lab", "backoff=0.2s") as site:
        said = site.up().stderr
        assert "going on without some nodes of ssh: ssh n03 failed" in said and "refused" in said
        assert site.ls("nodes") == ["n01", "n02"]
        assert site.info("nodes/n02")["addr"].startswith(f"{lab.hosts[1].ip}:")
        assert_keys_are_private(site)
        done = site.uem("run", "--on=lab/num=2/cpus=3", "sh", "-c", "echo $UEM_NODE $(id -un)")
        assert sorted(done.stdout.splitlines()) == [f"n01 {USER}", f"n02 {USER}"]

        # A daemon that is killed has its jobs ended, and the host gets a new one.
        job = site.submit("name=n01", "exec sleep 600")
        sleeper = eventually(lambda: [it for it in lab.processes(0) if it.name() == "sleep"])
        first = site.info("nodes/n01")["allocation"]
        [daemon] = (it for it in lab.processes(0) if "--provided" in it.cmdline())
        daemon.kill()
        assert "n01" in site.await_info(f"proc/{job}", state="lost")["reason"]
        eventually(lambda: not sleeper[0].is_running())
        eventually(lambda: site.info("nodes/n01")["allocation"] != first)

        site.submit("name=n02", "exec sleep 600")
        site.down()
        eventually(lab.processes, lambda left: not left)
        assert site.leftovers() == []


def test_on_demand_a_host_comes_and_goes_and_its_output_outlives_its_successor(lab):
    with lab.site("n01,n02", "idle=0.3s") as site:
        site.up()
        assert site.ls("nodes") == []
        job = site.submit("name=n02", "echo first")
        assert site.wait(job) == 0
        eventually(lambda: site.ls("nodes") + site.leftovers(), lambda left: not left)
        site.await_info(f"proc/{site.submit('name=n02', 'sleep 600')}", state="running")
        assert site.ls("nodes") == ["n02"]
        assert site.uem("logs", job).stdout == "first\n"


def test_uem_up_fails_if_no_host_can_be_had(lab):
    with lab.site("n01", "uem=/no/uem") as site:
        assert "ssh n01 failed: sh: 1: /no/uem: not found" in site.up(status=1).stderr
