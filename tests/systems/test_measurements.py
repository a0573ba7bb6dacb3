import json
import os
import sys
from types import SimpleNamespace

import pytest

from harness.cluster import Cluster
from harness.waiting import eventually
from tests.systems.machines import Machines
from uemfs.model.usage import Usage, figures, together
from uemfs.node.systems import profiles
from uemfs.node.systems.loads import Loads
from uemfs.node.systems.quanta import lost_share
from uemfs.node.systems.sysroot import Sysroot
from uemfs.node.systems.system import System


def measured(cluster, *commands, on="name=l1"):
    job = cluster.start(*commands, on=f"app=measured/{on}")
    assert cluster.wait(job) == 0
    lines = eventually(
        lambda: [it for it in cluster.read("history").splitlines() if f'"{job}"' in it]
    )
    line, info = json.loads(lines[0]), cluster.info(f"proc/{job}")
    assert all(float(info[key]) == line[key] for key in ("parallelism", "syscall_rate"))
    return line


def test_the_reads_and_writes_of_every_process_of_a_job_are_counted(mixed):
    copy = "dd if=/dev/zero of=/dev/null bs=1 count=5000 status=none"
    job = measured(mixed, "procs 2", f"sh {copy}; ({copy})", on="name=l1/cpus=2")
    calls = job["syscall_rate"] * max(job["cpu_seconds"], job["run_seconds"])
    assert calls == pytest.approx(2 * 2 * 2 * 5000, rel=0.01)


def test_computing_and_waiting_are_told_apart(mixed):
    python = f"exec {sys.executable} -IS -c"
    busy = measured(mixed, f"{python} 'for _ in range(3_000_000): pass'")
    waiting = measured(mixed, f"{python} 'import time; [time.sleep(.001) for _ in range(200)]'")
    kernel = measured(mixed, "exec dd if=/dev/urandom of=/dev/null bs=1M count=30")
    assert busy["kernel_share"] < 0.5 < kernel["kernel_share"]
    assert waiting["context_switches"] >= 200 and waiting["parallelism"] < 0.5
    assert busy["parallelism"] == pytest.approx(
        busy["cpu_seconds"] / busy["run_seconds"], abs=0.002
    )


def test_figures_do_not_grow_with_the_size_of_a_job():
    member = Usage(run_s=10, user_s=30, kernel_s=10, syscalls=400, switches=80)
    one, four = figures(member, 1), figures(together([member] * 4), 4)
    assert one == four | {"context_switches": 80}
    assert list(one.values()) == [4, 10, 80, 2, 0.25]


def test_noise_is_the_share_of_time_beyond_the_quickest_round():
    assert lost_share([100] * 10) == 0
    assert lost_share([100] * 9 + [1100]) == 0.5


def test_the_loads_of_the_two_kernels_are_kept_apart(tmp_path, monkeypatch):
    machines = Machines(tmp_path)
    monkeypatch.setenv("PATH", machines.path)
    system = System(profiles.known({}), None, Sysroot(machines.mos("n", "2-3"), "n"), (0, 1))
    loads = Loads(system, SimpleNamespace())

    def after(ticks, *busy):
        rows = [f"cpu{cpu} {it} 0 0 {ticks - it} 0 0 0 0 0 0\n" for cpu, it in enumerate(busy)]
        machines.write("n", {"proc/stat": "".join(["cpu  1 1 1 1\n", *rows, "intr 5\n"])})
        return loads.measure()

    assert after(100, 0, 0, 0, 0) == {"load_linux": "0.00", "load_lwk": "0"}
    machines.write("n", {"sys/kernel/mOS/lwkcpus_reserved": "2-3\n"})
    assert after(200, 100, 50, 100, 100) == {"load_linux": "1.50", "load_lwk": "2"}
    assert after(300, 200, 110, 200, 200)["load_linux"] == "1.50"  # too small a change to tell of


def test_noise_is_probed_through_the_launcher_and_only_on_idle_cpus(tmp_path, monkeypatch):
    machines = Machines(tmp_path)
    monkeypatch.setenv("PATH", machines.path)
    nodes = f"name=m sysroot={machines.mos('m', '4-5')}", "name=l"
    calls = tmp_path / "m" / "calls"

    def probed():
        return [json.loads(it)[2] for it in calls.read_text().splitlines() if "quanta.py" in it]

    with Cluster(*nodes, settings={"noise_interval": "50ms"}, mount=False) as cluster:
        for name in "ml":
            info = eventually(
                lambda name=name: cluster.info(f"nodes/{name}"), lambda it: "noise" in it
            )
            assert 0 <= float(info["noise"]) < 1
        assert float(info["load_linux"]) <= os.cpu_count() and "load_lwk" not in info
        assert set(probed()) == {"4"}
        for _ in range(5):  # yod would refuse any of these while a probe had one of its CPUs
            assert cluster.wait(cluster.start("exec true", on="name=m")) == 0
        job = cluster.start("sh echo $LWK_CPUS; cat", on="name=m/cpus=1")
        assert eventually(lambda: cluster.read(f"proc/{job}/log/stdout")) == "4\n"
        machines.calls("m")
        assert set(eventually(probed, lambda cpus: len(cpus) > 1)) == {"5"}
