import subprocess

import pytest

from harness.cluster import UEM, finish
from harness.needs import need_fuse
from harness.unshared_cluster import UnsharedCluster
from harness.waiting import eventually


class Site(UnsharedCluster):
    def from_caller(self, directory, *arguments):
        """Start `uem` on a host that has no daemon."""
        argv = self.caller.command([UEM, *map(str, arguments)])
        return self.spawn(*argv, cwd=directory, env=self.caller_environment)

    def run(self, directory, *arguments, status=0):
        return finish(self.from_caller(directory, "run", *arguments), status, "")

    def leftovers(self):
        """Processes, mounts and files that jobs and their callers have left."""
        found = self.processes_of_jobs()
        found += map(str, self.dir.glob("*/state/borrowed/*~*"))
        for daemon in (self.running[name].pid for name in self.kinds):
            with open(f"/proc/{daemon}/mounts") as mounts:
                found += (line for line in mounts if f" {self.private}/" in line)
            seen = subprocess.run(["ls", f"/proc/{daemon}/root{self.private}"], capture_output=True)
            found += seen.stdout.split()
        return found


@pytest.fixture(scope="session")
def site():
    need_fuse()
    with Site(nodes=4, cpus=2) as site:
        yield site


@pytest.fixture
def here(site, request):
    """A directory that no node has. Nothing that the test starts may stay."""
    path = site.private / "".join(filter(str.isalnum, request.node.name))[-40:] / "work"
    path.mkdir(parents=True)
    yield path
    site.clear()
    eventually(site.leftovers, lambda found: not found)
