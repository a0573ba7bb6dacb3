"""Output is read whole and in order, though its node is out of reach for a while."""

from concurrent.futures import ThreadPoolExecutor

import psutil

from harness.waiting import eventually
from tests.recovery.faults import Marked, bring_back, take_away
from tests.tasks.lists import begin, gate, statuses

BOTH = "name=a,b/num=2"


def test_a_task_list_ends_though_its_home_was_cut_off_from_the_other_node(site, tmp_path):
    task = f"touch {tmp_path}/$UEM_NODE; {gate(tmp_path / 'open')}"
    job = begin(site, [task] * 2, on=BOTH, home="a")
    eventually(lambda: (tmp_path / "a").exists() and (tmp_path / "b").exists())
    site.kill("root")  # which leaves `a` as its own top, where a lost node's output is sought
    bring_back(site, "root")
    (tmp_path / "open").touch()
    site.await_info(f"proc/{job}", state="done")
    assert statuses(site, job) == [0, 0]


def test_a_later_run_on_a_node_that_was_lost_keeps_all_its_output(site):
    job = Marked(site, "retry 1", on=BOTH, directory="queue").exec().running(2)
    eventually(lambda: site.read(f"{job.path}/log/stdout"), lambda it: it == "before\n" * 2)
    shepherd = psutil.Process(dict(job.starts)["b"]).parent()
    shepherd.kill()
    job.running(4)
    eventually(lambda: site.read(f"{job.path}/log/stdout"), lambda it: it == "before\n" * 4)

    take_away(site, "b")
    with ThreadPoolExecutor() as threads:
        reading = threads.submit(site.read, f"{job.path}/stdout")
        eventually(lambda: reading.done() or f"{job.id}/stdout" in site.read("blocked"))
        bring_back(site, "b")
        job.open_gate()
        assert reading.result() == "before\n" * 4 + "after\n" * 2
