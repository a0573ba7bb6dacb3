"""Hosts for a test: network namespaces on one bridge, which has a namespace of its own.

Nothing is added to the machine's own network, and no namespace has a name. Each lasts as long as
a process that waits on a pipe from the test, so even a test that is killed leaves none behind.

    with Network() as network:
        a, b = network.add_host(), network.add_host()
        a.run(["ping", "-c1", b.ip], check=True)
        b.partition()
"""

import os
import subprocess

from harness.needs import need, need_program, need_root


class _Namespace:
    def __init__(self):
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo made; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self.pid = self._holder.pid
        self._children = []
        made = self._holder.stdout.readline()
        if not made:
            self.destroy()
        need(made, "permission to make network namespaces")

    def command(self, argv):
        """`argv`, made to run inside. nsenter execs it, so a child's pid is the program's."""
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net", *map(os.fspath, argv)]

    def run(self, argv, **options):
        return subprocess.run(self.command(argv), **options)

    def popen(self, argv, **options):
        """Start it inside. If it is still running when the namespace ends, it is killed."""
        self._children.append(subprocess.Popen(self.command(argv), **options))
        return self._children[-1]

    def configure(self, *lines):
        """Run `ip` commands inside."""
        self.run([need_program("ip"), "-batch", "-"], input="\n".join(lines), text=True, check=True)

    def destroy(self):
        for process in (*self._children, self._holder):
            with process:
                process.kill()


class Host(_Namespace):
    """One interface, whose name differs from host to host, and no default route."""

    def __init__(self, switch, number):
        super().__init__()
        self.ip = f"10.77.0.{number}"
        self.interface = f"link{number}"
        self._switch, self._port = switch, f"port{number}"

    def plug_in(self):
        self._switch.configure(
            f"link add {self._port} type veth peer name {self.interface} netns {self.pid}",
            f"link set {self._port} master bridge0 up",
        )
        self.configure(
            "link set lo up",
            f"address add {self.ip}/24 dev {self.interface}",
            f"link set {self.interface} up",
        )

    def partition(self):
        """Drop its packets silently: its own link stays up."""
        self._switch.configure(f"link set {self._port} nomaster")

    def heal(self):
        self._switch.configure(f"link set {self._port} master bridge0")


class Network:
    def __init__(self):
        need_root()
        for program in ("ip", "unshare", "nsenter"):
            need_program(program)
        self.hosts = []
        self._switch = _Namespace()
        self._switch.configure("link add bridge0 up type bridge mcast_snooping 0")

    def add_host(self):
        self.hosts.append(Host(self._switch, len(self.hosts) + 1))
        self.hosts[-1].plug_in()
        return self.hosts[-1]

    def destroy(self):
        for namespace in (*self.hosts, self._switch):
            namespace.destroy()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.destroy()
