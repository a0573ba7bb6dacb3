"""The Python API in a program that forks."""

import sys
import textwrap

from harness.cluster import finish

START = """
import os, sys, time, uemfs

def in_child(work):
    if not (child := os.fork()):
        work()
        sys.exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
"""


def python(cluster, program):
    return cluster.spawn(sys.executable, "-W", "ignore", "-c", START + textwrap.dedent(program))


def test_a_child_has_its_own_connection_and_leaves_the_parent_its_jobs(cluster):
    program = """
        import multiprocessing

        def echo(n):
            return int(api.run(["echo", str(n)]).stdout)

        with uemfs.connect() as api, api.allocate() as job:
            in_child(lambda: None)
            in_child(lambda: job.ctl("env", "A=child"))
            with multiprocessing.get_context("fork").Pool(3) as pool:
                assert pool.map(echo, range(6), 1) == list(range(6))
            job.exec("sh", "-c", "cat; echo $A")
            in_child(lambda: job.feed(b"fed "))
            print(job.wait(), job.stdout())
    """
    assert finish(python(cluster, program)).stdout == "0 b'fed child\\n'\n"


def test_a_child_does_not_keep_the_jobs_of_a_dead_parent(cluster):
    program = """
        job = uemfs.connect().allocate()
        job.ctl("transient")
        job.exec("sleep", "600")
        os._exit(0) if os.fork() else sys.stdin.read()
    """
    with python(cluster, program) as parent:
        assert parent.wait(30) == 0
        cluster.await_idle()


def test_a_child_leaves_the_executor_to_its_parent(cluster):
    program = """
        def refused(call):
            try:
                call()
            except RuntimeError as error:
                print("forked child" in str(error), flush=True)

        def hold():
            while not os.path.exists(gate):
                time.sleep(0.01)
            return "held"

        gate = f"gate{os.getpid()}"
        with uemfs.Executor("cpus=1") as pool:
            future = pool.submit(hold)
            in_child(lambda: (refused(future.result), refused(lambda: pool.submit(abs, 1))))
            in_child(lambda: print(uemfs.Executor("cpus=1").submit(abs, -2).result(), flush=True))
            open(gate, "w").close()
            print(future.result(), pool.submit(abs, -1).result())
    """
    assert finish(python(cluster, program)).stdout == "True\nTrue\n2\nheld 1\n"
