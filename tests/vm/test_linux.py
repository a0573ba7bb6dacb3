"""Real Linux guests, as jobs."""

import hashlib
import http.server
import re
import shlex
import socket
import threading

import psutil
import pytest

from harness.images import KERNEL_ARGUMENTS, PROMPT, SPARE_SECTOR
from harness.waiting import eventually

pytestmark = pytest.mark.timeout(400)  # the first run on a machine fetches a kernel


class Console:
    def __init__(self, cluster, directory):
        self._cluster, self._directory = cluster, directory
        self._prompts = 0
        self._answer()

    def ask(self, line):
        self.type(line)
        return self._answer()

    def type(self, line):
        self._cluster.write(f"{self._directory}/stdin", f"{line}\n", append=True)

    def _answer(self):
        self._prompts += 1
        text = eventually(
            lambda: self._cluster.read(f"{self._directory}/log/stdout"),
            lambda text: text.count(PROMPT) >= self._prompts,
            timeout_s=150,
        )
        return text.split(PROMPT)[self._prompts - 1].replace("\x1b[6n", "").strip()


def test_two_guests_from_one_image(cluster, linux, tmp_path):
    digest = hashlib.sha256(linux.read_bytes()).digest()
    job = cluster.sh(f"""
        cd cloud/num=2/mem=384M; id=$(cat clone); echo $id
        echo env TMPDIR={tmp_path} > $id/ctl
        echo boot {linux} > $id/ctl""").strip()
    consoles = [Console(cluster, f"proc/{job}/{rank}") for rank in (0, 1)]

    macs = {console.ask("cat /sys/class/net/eth0/address") for console in consoles}
    assert len(macs) == 2
    assert all(re.fullmatch("52(:[0-9a-f]{2}){5}", mac) for mac in macs)
    assert consoles[0].ask("ip link set eth0 up; cat /sys/class/net/eth0/carrier") == "0"

    write = f"dd of=/dev/vda seek={SPARE_SECTOR} conv=sync,fsync status=none"
    read = f"dd if=/dev/vda skip={SPARE_SECTOR} count=1 iflag=direct status=none | tr -d '\\0'"
    assert consoles[0].ask(f"echo first | {write}; {read}") == "first"
    assert consoles[1].ask(read) == ""
    assert consoles[1].ask(f"echo second | {write}; {read}") == "second"
    assert consoles[0].ask(read) == "first"

    guests = [it for it in psutil.process_iter(["cmdline"]) if f"file={linux}" in str(it.info)]
    assert len(guests) == 2
    assert not list(tmp_path.iterdir())  # the overlays have no name that could be left behind
    consoles[0].type("poweroff -f")
    assert cluster.read(f"proc/{job}/0/wait") == "0\n"
    cluster.write(f"proc/{job}/ctl", "kill\n")
    assert (cluster.wait(job), cluster.info(f"proc/{job}")["state"]) == (143, "killed")
    assert not any(guest.is_running() for guest in guests)
    assert hashlib.sha256(linux.read_bytes()).digest() == digest


@pytest.fixture
def web_port():
    class Greeter(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nhello from the node")

    with http.server.HTTPServer(("127.0.0.1", 0), Greeter) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server.server_port
        server.shutdown()


def test_a_domain_file_with_a_network(cluster, linux, web_port):
    domain = linux.with_name("domain.xml")
    domain.write_text(f"""
        <domain type='kvm'>
          <memory unit='GiB'>8</memory> <vcpu>1</vcpu>
          <os>
            <type machine='pc-q35-9.0'>hvm</type> <kernel>vmlinuz</kernel> <initrd>initrd</initrd>
            <cmdline>{KERNEL_ARGUMENTS} who=%{{job}},x</cmdline>
          </os>
          <devices>
            <disk type='file'><source file='linux.img'/><target dev='vda'/><readonly/></disk>
            <interface type='user'><mac address='52:54:00:AB:CD:EF'/></interface>
          </devices>
        </domain>""")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    job = cluster.start(
        shlex.join(["boot", str(domain), f"forward={port}:80"]), on="cpus=2/mem=320M"
    )
    console = Console(cluster, f"proc/{job}")

    assert console.ask("nproc") == "2"
    kib = int(console.ask("awk '/DirectMap/ {sum += $2} END {print sum}' /proc/meminfo"))
    assert 215 < kib / 1024 <= 222
    assert console.ask("cat /proc/cmdline").endswith(f"who={job},x")
    assert console.ask("cat /sys/block/vda/ro") == "1"
    assert console.ask("cat /sys/class/net/eth0/address") == "52:54:00:ab:cd:ef"
    console.ask("ip addr add 10.0.2.15/24 dev eth0; ip link set eth0 up; httpd -h /proc/sys/kernel")
    assert console.ask(f"wget -qO- http://10.0.2.2:{web_port}/") == "hello from the node"
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        connection.sendall(b"GET /ostype HTTP/1.0\r\n\r\n")
        assert connection.makefile("rb").readline().split()[1] == b"200"

    # A guest that uses up its memory panics by itself: the job's limit is not what ends it.
    console.type("echo 2 > /proc/sys/vm/panic_on_oom; tail /dev/zero")
    assert cluster.wait(job) == 1
    assert cluster.read(f"proc/{job}/stderr").splitlines() == [
        "boot: the guest gets 221M of its 8G; ask for more with mem=",
        "boot: the guest's kernel panicked",
    ]
