"""A private, real Slurm, tuned in Slurm's favour.

    with Slurm(nodes=4, cpus=2) as slurm, slurm.inside():
        subprocess.run(["srun", "-Q", "-n1", "true"], check=True)

It has its own munge key and its own network (loopback only), host name and process ids, so
nothing outlives the block and the system's Slurm, if any, is not touched. It needs root, and
Debian's slurm-wlm, munge, iproute2, util-linux and tini. State lies under TMPDIR.
"""

import ctypes
import os
import resource
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

import psutil

from harness import unprivileged
from harness.needs import require_marker

PACKAGES = "slurm-wlm munge iproute2 util-linux tini"

_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
_PROGRAMS = ("slurmctld", "slurmd", "srun", "sinfo", "munged", "unshare", "ip", "tini")
_START_S = 60

# Nothing is accounted or confined, which is the least work Slurm can be given.
_SETTINGS = {
    "ClusterName": "peer",
    "SlurmctldHost": "localhost(127.0.0.1)",
    "SlurmUser": "root",
    "AuthType": "auth/munge",
    "CredType": "cred/munge",
    "MailProg": "/bin/true",
    "MpiDefault": "none",
    "ReturnToService": "2",
    "ProctrackType": "proctrack/pgid",
    "TaskPlugin": "task/none",
    "SelectType": "select/cons_tres",
    "SelectTypeParameters": "CR_CPU",
    "SlurmdParameters": "config_overrides",
    "AccountingStorageType": "accounting_storage/none",
    "JobAcctGatherType": "jobacct_gather/none",
    "JobCompType": "jobcomp/none",
    "MaxArraySize": "100001",
    "MaxJobCount": "200000",
    "MaxStepCount": "200000",
    # As Slurm's guide to high throughput advises.
    "SchedulerType": "sched/builtin",
    "PriorityType": "priority/basic",
    "MinJobAge": "10",
    "MessageTimeout": "30",
    "SlurmctldPort": "6817-6820",
    "SlurmctldDebug": "error",
    "SlurmdDebug": "error",
    # Unlike that guide, never defer: batching leaves a small cluster idle. With an epilog,
    # Slurm 22.05 schedules as each job ends instead of every second or two.
    "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0",
    "Epilog": "/bin/true",
}

# Runs in the new namespaces, and ends, taking all in them along, when its input does.
_HOST = """
echo localhost > /proc/sys/kernel/hostname
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # Slurm's look-ups want an address besides 127.0.0.1
echo 4096 > /proc/sys/net/core/somaxconn
echo 4096 > /proc/sys/net/ipv4/tcp_max_syn_backlog
echo 20000 65535 > /proc/sys/net/ipv4/ip_local_port_range
echo ready
while read -r daemon; do setsid -f $daemon < /dev/null >> daemons.log 2>&1; done
"""


def lack() -> str:
    """Why Slurm cannot run here, or "" if it can."""
    if not all(shutil.which(program, path=_PATH) for program in _PROGRAMS):
        return f"Slurm is missing: apt-get install --no-install-recommends {PACKAGES}"
    return "a private Slurm needs root" if os.geteuid() else ""


class PrivateSlurm:
    """Nodes n1 to nN, each with its own slurmd. `settings` add to slurm.conf; "" drops a key.

    `hardware` adds to each node's line, and `partitions` are more lines' words after their names.
    `gpus` are device files that stand in for each node's GPUs.
    """

    def __init__(
        self,
        nodes: int = 1,
        cpus: int | None = None,
        *,
        features: Mapping[str, str] | None = None,
        settings: Mapping[str, str] | None = None,
        hardware: Mapping[str, int] | None = None,
        partitions: Mapping[str, str] | None = None,
        gpus: Sequence[str] = (),
    ) -> None:
        self.names = [f"n{number}" for number in range(1, nodes + 1)]
        self._cpus = cpus or len(os.sched_getaffinity(0))
        self._features = features or {}
        self._settings = settings or {}
        self._hardware, self._partitions, self._gpus = hardware or {}, partitions or {}, gpus

    def __enter__(self) -> Self:
        require_marker("slurm")
        if why := lack():
            raise SystemExit(why)
        with ExitStack() as stack:
            self.dir = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
            self.dir.chmod(0o755)
            self._configure()
            self._host = stack.enter_context(self._new_host())
            if not self._host.stdout.readline():
                raise RuntimeError("cannot make the namespaces for Slurm")
            self._start_daemons()
            self._close = stack.pop_all().close
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Programs that this thread starts meanwhile reach this Slurm, with no wrapper to time."""
        with ExitStack() as stack:
            for kind in ("net", "uts"):
                own = stack.enter_context(open(f"/proc/thread-self/ns/{kind}"))
                with open(f"/proc/{self._host.pid}/ns/{kind}") as theirs:
                    _join_namespace(theirs.fileno())
                stack.callback(_join_namespace, own.fileno())
            outer = dict(os.environ)
            stack.callback(_set_environment, outer)
            _set_environment(self._environment())
            yield

    def run(self, *argv: str) -> str:
        """The output of one of Slurm's commands, which must succeed."""
        with self.inside():
            return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True).stdout

    def as_user(self) -> list[str]:
        """Words before a command that is to run on this Slurm's host, as a user without root."""
        [init] = psutil.Process(self._host.pid).children()
        enter = ["nsenter", f"--target={init.pid}", "--net", "--uts", "--mount", "--pid"]
        return [*enter, *unprivileged.dropping_root(), "env", f"SLURM_CONF={self.dir}/slurm.conf"]

    def forget_jobs(self) -> None:
        """Start the controller again without its state, as after the loss of its disk."""
        [controller] = (it for it in self.daemons() if it.name() == "slurmctld")
        controller.kill()
        psutil.wait_procs([controller], _START_S)
        self._start_controller()

    def daemons(self) -> list[psutil.Process]:
        return psutil.Process(self._host.pid).children(recursive=True)

    def _environment(self) -> dict[str, str]:
        foreign = ("SLURM_", "SBATCH_", "SALLOC_", "SRUN_")
        variables = {key: value for key, value in os.environ.items() if not key.startswith(foreign)}
        return variables | {"SLURM_CONF": str(self.dir / "slurm.conf")}

    def _configure(self) -> None:
        places = {
            "AuthInfo": f"socket={self.dir}/munge.socket",
            "StateSaveLocation": f"{self.dir}/state",
            "SlurmdSpoolDir": f"{self.dir}/spool/%n",
            "SlurmctldPidFile": f"{self.dir}/slurmctld.pid",
            "SlurmdPidFile": f"{self.dir}/%n.pid",
            "SlurmctldLogFile": f"{self.dir}/slurmctld.log",
            "SlurmdLogFile": f"{self.dir}/%n.log",
        }
        settings = _SETTINGS | places | dict(self._settings)
        lines = [f"{key}={value}" for key, value in settings.items() if value]
        memory_mib = psutil.virtual_memory().total // 2**20 // len(self.names)
        hardware = {"CPUs": self._cpus, "Sockets": 1, "CoresPerSocket": self._cpus}
        hardware |= {"ThreadsPerCore": 1, "RealMemory": memory_mib, **self._hardware}
        words = " ".join(f"{key}={value}" for key, value in hardware.items())
        if self._gpus:
            lines.append("GresTypes=gpu")
            words += f" Gres=gpu:{len(self._gpus)}"
            devices = "".join(f"Name=gpu File={it}\n" for it in self._gpus)
            (self.dir / "gres.conf").write_text(devices)
        for port, name in enumerate(self.names, 17001):
            features = f" Features={self._features[name]}" if name in self._features else ""
            lines.append(
                f"NodeName={name} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port}"
                f" {words}{features}"
            )
            (self.dir / "spool" / name).mkdir(parents=True)
        lines.append("PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP")
        lines += (f"PartitionName={name} Nodes=ALL {it}" for name, it in self._partitions.items())
        (self.dir / "slurm.conf").write_text("\n".join(lines) + "\n")
        (self.dir / "plugstack.conf").touch()
        (self.dir / "state").mkdir()
        (self.dir / "munge.key").touch(0o600)
        (self.dir / "munge.key").write_bytes(os.urandom(128))

    def _new_host(self) -> subprocess.Popen[str]:
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        script = f"ulimit -n {most_files}\n{unprivileged.exposing_script()}{_HOST}"
        unshare = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        return subprocess.Popen(
            [*unshare, "tini", "--", "sh", "-ec", script],
            cwd=self.dir,
            env=self._environment() | {"PATH": _PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def _start_daemons(self) -> None:
        files = (f"--{kind}-file={self.dir}/munge.{kind}" for kind in ("key", "pid", "seed"))
        socket = self.dir / "munge.socket"
        self._start(f"munged --foreground --num-threads=10 --socket={socket} {' '.join(files)}")
        self._await("munged", socket.exists)
        self._start_controller()
        for name in self.names:
            self._start(f"slurmd -D -N {name}")
        all_idle = ["idle"] * len(self.names) * (1 + len(self._partitions))
        self._await("slurmd", lambda: self._ask("sinfo", "-hNo%T").split() == all_idle)

    def _start_controller(self) -> None:
        self._start("slurmctld -D -c -i")
        self._await("slurmctld", lambda: "UP" in self._ask("scontrol", "ping"))

    def _start(self, command: str) -> None:
        print(command, file=self._host.stdin, flush=True)

    def _ask(self, *argv: str) -> str:
        with self.inside():
            return subprocess.run(["timeout", "2", *argv], capture_output=True, text=True).stdout

    def _await(self, what: str, is_up: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _START_S
        while not is_up():
            logs = "".join(log.read_text(errors="replace") for log in self.dir.glob("*.log"))
            if "fatal:" in logs or time.monotonic() > deadline:
                raise RuntimeError(f"{what} did not start:\n{logs[-2000:]}")
            time.sleep(0.05)


def _join_namespace(descriptor: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(descriptor, 0):
        raise OSError(ctypes.get_errno(), "setns failed")


def _set_environment(variables: Mapping[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)
