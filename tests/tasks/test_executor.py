"""`uemfs.Executor` on real daemons."""

import os
import threading
import time
from concurrent.futures import BrokenExecutor

import pytest

import uemfs
from tests.support.waiting import eventually
from tests.tasks.lists import BOTH


def test_closures_run_in_lasting_workers_on_every_node(cluster, tmp_path, capsys):
    def meet(_):
        (tmp_path / str(os.getpid())).touch()
        while len(list(tmp_path.iterdir())) < 4:
            time.sleep(0.01)
        return os.environ["UEM_NODE"], os.getpid()

    with uemfs.Executor(BOTH, addr=cluster.socket()) as pool:
        workers = set(pool.map(meet, range(4)))
        assert set(pool.map(meet, range(50))) <= workers
        assert list(pool.map(lambda n: n * n, range(2000))) == [n * n for n in range(2000)]
        assert pool.submit(bytes.upper, b"x" * 3_000_000).result() == b"X" * 3_000_000
        pool.submit(print, "said")
    assert sorted(node for node, _ in workers) == ["a", "a", "b", "b"]
    assert capsys.readouterr().err == "said\n"
    cluster.await_idle()


def test_a_bad_call_fails_alone(cluster):
    with uemfs.Executor(addr=cluster.socket()) as pool:
        error = pool.submit(lambda: 1 / 0).exception()
        assert isinstance(error, ZeroDivisionError) and "in <lambda>" in str(error.__cause__)
        assert "pickle" in str(pool.submit(id, threading.Lock()).exception())
        assert "pickle" in str(pool.submit(lambda: threading.Lock()).exception())
        assert pool.submit(int, "7", base=8).result() == 7


def test_a_dead_worker_fails_its_calls_and_the_others_go_on(cluster):
    with uemfs.Executor("cpus=2", addr=cluster.socket()) as pool:
        with pytest.raises(BrokenExecutor, match="status 9"):
            pool.submit(os._exit, 9).result()
        assert pool.submit(abs, -1).result() == 1
        assert isinstance(pool.submit(os._exit, 9).exception(), BrokenExecutor)
        with pytest.raises(BrokenExecutor):
            pool.submit(abs, -1)


def test_shutdown_can_cancel_what_has_not_begun(cluster, tmp_path):
    def hold():
        while not (tmp_path / "go").exists():
            time.sleep(0.01)

    pool = uemfs.Executor(addr=cluster.socket())
    first, second = pool.submit(hold), pool.submit(hold)
    eventually(first.running)
    pool.shutdown(wait=False, cancel_futures=True)
    (tmp_path / "go").touch()
    pool.shutdown()
    assert (first.result(), second.cancelled()) == (None, True)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(hold)


def test_terms_that_no_node_has_are_refused(cluster):
    with pytest.raises(FileNotFoundError, match="gpus"):
        uemfs.Executor("gpus=64", addr=cluster.socket())
