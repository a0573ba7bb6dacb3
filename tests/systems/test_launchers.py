"""Detection and launch, against stand-ins."""

import errno

import pytest

from harness.waiting import eventually
from tests.systems.machines import GIB
from uemfs.node.systems.sysroot import cpu_ids


def output(cluster, *commands, on):
    job = cluster.start(*commands, on=on)
    assert cluster.wait(job) == 0, cluster.read(f"proc/{job}/stderr")
    return cluster.read(f"proc/{job}/stdout")


def test_a_detected_node_shows_its_partition_whatever_it_declares(mixed):
    wanted = {"os": "mos", "lwkcpus": "12", "cpus": "12", "mem": str(12 * GIB), "launcher": "yod"}
    assert wanted.items() <= mixed.info("nodes/m1").items()
    wanted = {"os": "mckernel", "lwkcpus": "4", "launcher": "mcexec"}
    assert wanted.items() <= mixed.info("nodes/k").items()


def test_what_is_read_from_the_system_cannot_be_retagged(mixed):
    for tag in ("lwkcpus=99", "os=linux", "launcher=none", "noise=0"):
        with pytest.raises(OSError, match="belongs to the system") as raised:
            mixed.write("nodes/m1/ctl", f"tag {tag}\n")
        assert raised.value.errno == errno.EINVAL


def test_a_node_that_is_merely_tagged_runs_jobs_plainly(mixed):
    info = mixed.info("nodes/t")
    assert (info["os"], info["launcher"], info["cpus"]) == ("mos", "none", "4")
    job = mixed.start("sh echo [$LWK_CPUS]", on="name=t")
    assert mixed.read(f"proc/{job}/stdout") == "[]\n"
    assert mixed.info(f"proc/{job}")["cpus"] == "1"


def test_a_job_gets_the_whole_partition_by_default(mixed, machines):
    assert output(mixed, "exec printf '<%s>' 'a b' '' -R", on="name=m1") == "<a b><><-R>"
    command = ["printf", "<%s>", "a b", "", "-R"]
    assert machines.calls("m1") == [["yod", "-c", "2-7,10-15", "-M", "12288M", *command]]


def test_each_process_gets_its_share_of_cpus_and_memory(mixed, machines):
    output(mixed, "procs 3", "exec true", on="name=m1")
    shares = sorted((call[2], call[4]) for call in machines.calls("m1"))
    assert shares == [("12-15", "4096M"), ("2-5", "4096M"), ("6-7,10-11", "4096M")]
    output(mixed, "procs 2", "exec true", on="name=m1/cpus=2/mem=1G")
    assert sorted(call[2:5:2] for call in machines.calls("m1")) == [["2", "512M"], ["3", "512M"]]


def test_no_lwk_cpu_goes_to_two_jobs(mixed):
    jobs = [mixed.start("sh echo $LWK_CPUS; cat", on=f"name=m1/cpus={n}") for n in (5, 4, 3)]
    shown = [eventually(lambda job=job: mixed.read(f"proc/{job}/log/stdout")) for job in jobs]
    assert sorted(cpu for text in shown for cpu in cpu_ids(text)) == [*range(2, 8), *range(10, 16)]
    with pytest.raises(FileNotFoundError):
        mixed.start(on="name=m1/cpus=1", directory="cloud")
    late = mixed.start("sh echo $LWK_CPUS", on="name=m1/cpus=4", directory="queue")
    mixed.write(f"proc/{jobs[1]}/ctl", "eof\n")
    assert mixed.read(f"proc/{late}/stdout") == shown[1]


def test_a_job_that_names_no_memory_waits_for_its_part_of_it(mixed):
    mixed.start("exec cat", on="name=m1/cpus=1/mem=11G")
    assert "short of free mem" in mixed.read("cloud/name=m1/cpus=6/why")
    assert output(mixed, "exec echo fits", on="name=m1/cpus=1") == "fits\n"


def test_each_task_of_a_list_runs_on_its_slots_cpus(mixed):
    done = mixed.uem("map", "--on", "name=m1/cpus=3", input="echo $UEM_SLOT $LWK_CPUS\n" * 9)
    pairs = [tuple(map(int, line.split())) for line in done.stdout.splitlines()]
    assert len(pairs) == 9 and all(cpu == slot + 2 for slot, cpu in pairs)


def test_mckernel_is_told_each_process_cpus(mixed, machines):
    shown = output(mixed, "procs 2", "sh echo $LWK_CPUS", on="os=mckernel")
    assert sorted(shown.split()) == ["0-1", "2-3"]
    assert [call[:3] for call in machines.calls("k")] == [["mcexec", "-n", "2"]] * 2


def test_the_launcher_does_not_depend_on_the_jobs_path(mixed):
    assert output(mixed, "env PATH=/nowhere", "sh echo $LWK_CPUS", on="os=mckernel") == "0-3\n"


def test_a_new_system_takes_configuration_alone(mixed):
    assert mixed.info("nodes/l2")["os"] == "wrapped"
    assert output(mixed, "procs 2", "sh echo $WRAPPED", on="os=wrapped/cpus=2") == "1 of 2\n" * 2
