"""Daemons set up by hand on separate hosts, each from a certificate and a few lines."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness.namespaces import Network
from harness.waiting import eventually
from uemfs.daemon.local.processes import UEM, tree_at
from uemfs.peer.authority import Authority, holder


class Site:
    def __init__(self, path, network):
        self.path = path
        self.authority = Authority.create(path / "certs")
        self.head, self.worker, self.caller = (network.add_host() for _ in range(3))
        self.daemons = {}

    def start(self, host, kind, name):
        certificate = self.authority.issue(holder(kind, name))
        config = self.path / f"{name}.toml"
        config.write_text(
            f'name = "{name}"\ncertificate = "{certificate}"\n'
            f'state = "{name}"\nsocket = "{name}.socket"\n'
        )
        self.daemons[name] = host.popen([*UEM, kind, "--config", config])

    def uem(self, certificate, *arguments):
        """Run it on the caller's host, which has no daemon and knows no address."""
        environment = {
            "PATH": os.defpath,
            "UEM_CERT": str(certificate),
            "XDG_STATE_HOME": str(self.path),
        }
        options = {"capture_output": True, "text": True, "stdin": subprocess.DEVNULL, "cwd": "/"}
        return self.caller.run([*UEM, *arguments], env=environment, timeout=60, **options)

    def read(self, server, path):
        with tree_at(self.path / f"{server}.socket") as tree:
            return tree.read_file(path).decode()


@pytest.fixture(scope="module")
def site():
    with Network() as network:
        site = Site(Path(tempfile.mkdtemp(prefix="uem", dir="/tmp")), network)
        try:
            site.path.chmod(0o755)
            site.start(site.worker, "node", "n1")
            site.start(site.head, "registry", "head")
            eventually(lambda: site.read("head", "nodes/n1/status").startswith("n1 up"))
            yield site
        finally:
            for daemon in site.daemons.values():
                daemon.terminate()
                daemon.wait(30)
            shutil.rmtree(site.path)


def test_hosts_find_each_other_with_no_address_configured(site):
    assert f"addr={site.worker.ip}:7564\n" in site.read("head", "nodes/n1/info")


def test_a_user_runs_a_job_over_tls_until_revoked(site):
    nobody = site.authority.issue(holder("user", "nobody"))
    ran = site.uem(nobody, "run", "--", "id", "-un")
    assert (ran.stdout, ran.stderr) == ("nobody\n", "")
    site.authority.revoke(r.serial for r in site.authority.issued() if r.identity.name == "nobody")
    away_from_the_list = shutil.copy(nobody, site.path)
    refused = site.uem(away_from_the_list, "nodes")
    assert refused.returncode == 1 and "revoked" in refused.stderr


def test_another_clusters_user_is_refused(site):
    stranger = Authority.create(site.path / "other").issue(holder("admin", "root"))
    refused = site.uem(stranger, "nodes", "--addr", f"{site.head.ip}:7565")
    assert refused.returncode == 1 and "certificate" in refused.stderr
