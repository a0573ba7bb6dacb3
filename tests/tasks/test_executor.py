"""`uemfs.Executor` on real daemons."""

import asyncio
import dataclasses
import os
import pickle
import signal
import sys
import threading
import time
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor

import pytest

import uemfs
from harness.cluster import Cluster, finish
from harness.waiting import eventually
from tests.tasks.lists import BOTH
from uemfs.client.executor import same_host
from uemfs.client.executor.frames import MarkedStream, bodies, frame, new_mark


@pytest.fixture
def distant(monkeypatch):
    """As for a caller on another host, where nobody listens on a worker's socket."""
    monkeypatch.setattr(same_host, "_address", lambda name: f"\0nobody-{name.hex()}")


@pytest.fixture(params=["socket", "streams"])
def way(request):
    if request.param == "streams":
        request.getfixturevalue("distant")
    return request.param


def test_closures_run_in_lasting_workers_on_every_node(cluster, way, tmp_path, capsys):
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
        fed = [pool._session.stat(f"proc/{pool.job.id}/{rank}/stdin")[1] for rank in range(4)]
        assert [size > 0 for size in fed] == [way == "streams"] * 4
    assert sorted(node for node, _ in workers) == ["a", "a", "b", "b"]
    assert capsys.readouterr().err == "said\n"
    cluster.await_idle()


def test_a_worker_accepts_only_the_caller_that_has_read_its_offer():
    listener, (stdin, feeding) = same_host.CallerListener(), os.pipe()
    offer = listener.offer.removeprefix(same_host.OFFER)
    with ThreadPoolExecutor(1) as worker, open(stdin), open(feeding, "w"):
        accepted = worker.submit(listener.accept, stdin)
        assert same_host.connect(offer[:-1] + bytes([offer[-1] ^ 1])) is None
        with same_host.connect(offer) as caller, open(accepted.result(30), "rb") as connection:
            caller.sendall(b"call")
            assert connection.read(4) == b"call"


def test_a_bad_call_fails_alone(cluster):
    with uemfs.Executor(addr=cluster.socket()) as pool:
        error = pool.submit(lambda: 1 / 0).exception()
        assert isinstance(error, ZeroDivisionError) and "in <lambda>" in str(error.__cause__)
        assert "pickle" in str(pool.submit(id, threading.Lock()).exception())
        assert "pickle" in str(pool.submit(lambda: threading.Lock()).exception())
        assert pool.submit(int, "7", base=8).result() == 7


def test_a_worker_that_dies_fails_one_call_and_is_replaced(cluster, way, tmp_path):
    def prepare(word):
        sys.prepared = word
        return threading.Lock()

    def step(n, _):
        with open(tmp_path / "ran", "a") as ran:
            print(n, file=ran)
        if n % 100 == 50:
            os._exit(0) if n == 50 else os.kill(os.getpid(), signal.SIGKILL)
        return sys.prepared, os.getpid()

    options = {"initializer": prepare, "initargs": ["yes"], "addr": cluster.socket()}
    with uemfs.Executor("cpus=1", **options) as pool:
        # Large calls follow the fatal ones, so that a worker dies with part of one read.
        futures = [pool.submit(step, n, b"." * 300_000 * (n % 100 == 51)) for n in range(260)]
    failed = {n: it.exception() for n, it in enumerate(futures) if it.exception()}
    assert list(failed) == [50, 150, 250] and {*map(type, failed.values())} == {BrokenExecutor}
    assert "status 0" in str(failed[50]) and "signal 9" in str(failed[150])
    answers = {it.result() for it in futures if not it.exception()}
    assert [word for word, _ in answers] == ["yes"] * 4
    assert (tmp_path / "ran").read_text().split() == [str(n) for n in range(260)]


def test_a_mark_cuts_a_frame_short_wherever_the_chunks_end():
    mark, body = new_mark(), pickle.dumps("a.b")
    for cut in range(len(frame(body))):
        data = frame(body) + frame(body)[:cut] + mark + frame(body)
        for size in range(1, len(data)):
            stream = MarkedStream((data[at : at + size] for at in range(0, len(data), size)), mark)
            for is_last in False, True:
                assert [it for some in bodies(stream.until_mark()) for it in some] == [body]
                assert stream.has_ended == is_last


def test_a_signal_to_the_job_is_the_workers_to_handle(cluster):
    def catch():
        signal.signal(signal.SIGUSR1, lambda *_: setattr(sys, "caught", True))

    with uemfs.Executor("cpus=1", addr=cluster.socket()) as pool:
        pool.submit(catch).result(30)
        pool.job.ctl("signal", "USR1")
        eventually(lambda: pool.submit(lambda: hasattr(sys, "caught")).result(30))
        sleeping = pool.submit(time.sleep, 600)
        pool.job.kill()
        assert isinstance(sleeping.exception(30), BrokenExecutor)


@pytest.mark.parametrize(
    ("call", "said"), [((int, "x"), "ValueError"), ((os._exit, 3), "status 3")]
)
def test_an_initializer_that_fails_breaks_the_pool(cluster, call, said):
    options = {"initializer": call[0], "initargs": call[1:], "addr": cluster.socket()}
    with uemfs.Executor("cpus=2", **options) as pool:
        for _ in range(2):
            with pytest.raises(BrokenExecutor, match=f"the initializer failed.*{said}"):
                pool.submit(abs, -1).result(30)
    cluster.await_idle()


def test_env_is_added_to_the_callers(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("KEPT", "1")
    (tmp_path / "only_there.py").write_text("word = 'found'")
    env = {"ODD": "a 'b'\n%{rank}", "OMP_NUM_THREADS": "7", "PYTHONPATH": str(tmp_path)}
    with uemfs.Executor("cpus=1", addr=cluster.socket(), env=env) as pool:
        assert list(pool.map(os.getenv, [*env, "KEPT"])) == [*env.values(), "1"]
        assert pool.submit(lambda: __import__("only_there").word).result() == "found"
    for error, bad in (TypeError, {"N": 1}), (ValueError, {"A=B": ""}):
        with pytest.raises(error, match="env"):
            uemfs.Executor(addr=cluster.socket(), env=bad)


def test_dask_joblib_and_asyncio_use_the_whole_pool(cluster, tmp_path):
    import dask  # every process of the test run would pay for these
    import joblib

    def meet(name, count):
        """It returns once that many run together."""
        (tmp_path / f"{name}.{os.getpid()}").touch()
        while len(list(tmp_path.glob(f"{name}.*"))) < count:
            time.sleep(0.01)
        return os.getpid()

    def overlap(n):
        (mine := tmp_path / f"running.{n}").touch()
        time.sleep(0.02)
        count = len(list(tmp_path.glob("running.*")))
        mine.unlink()
        return count

    async def gathered():
        return await asyncio.gather(*(pool.submit(meet, "asyncio", 4) for _ in range(4)))

    with uemfs.Executor(BOTH, addr=cluster.socket()) as pool:
        workers = set(asyncio.run(gathered()))
        assert len(workers) == pool.size == 4
        with dask.config.set(scheduler=pool, num_workers=1):
            assert {*dask.compute(*(dask.delayed(meet)("dask", 4) for _ in range(4)))} == workers
        with joblib.parallel_config(pool.joblib_backend()):
            run, later = joblib.Parallel(), joblib.delayed
            assert set(run(later(meet)("joblib", 4) for _ in range(4))) == workers
            with pytest.raises(ZeroDivisionError):
                joblib.Parallel()(later(divmod)(1, n - 5) for n in range(100))
            assert run(later(abs)(-n) for n in range(3000)) == list(range(3000))
            assert max(joblib.Parallel(2)(later(overlap)(n) for n in range(12))) <= 2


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


def test_every_future_ends_whatever_its_call_raises_or_returns(cluster):
    class Picky(Exception):
        def __init__(self, first, second):
            super().__init__(first)

    class Empty(Exception):
        def __len__(self):
            return 0

    class Unspeakable(Exception):
        __repr__ = __str__ = __reduce__ = lambda self: sys.exit(1)

    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        pass

    class Exits:
        def __reduce__(self):
            return sys.exit, (4,)

    class Disguised(Exception):
        def __reduce__(self):
            return int, (1,)

    def throw(kind, *arguments):
        raise kind(*arguments)

    calls = [
        (SystemExit, sys.exit, 3),
        (KeyboardInterrupt, throw, KeyboardInterrupt),
        (GeneratorExit, throw, GeneratorExit),
        (TypeError, throw, Picky, 1, 2),
        (RuntimeError, throw, Empty),
        (RuntimeError, throw, Unspeakable),
        (RuntimeError, throw, Disguised),
        (RuntimeError, lambda: throw(ValueError, threading.Lock())),
        (Frozen, throw, Frozen),
        (SystemExit, Exits),
        (EOFError, input),
    ]
    with uemfs.Executor("cpus=1", addr=cluster.socket()) as pool:
        for kind, *call in calls:
            assert type(pool.submit(*call).exception(30)) is kind
        assert "Picky: 1" in str(pool.submit(throw, Picky, 1, 2).exception().__cause__)
        pool.submit(time.sleep, 0.1).add_done_callback(lambda _: throw(SystemExit))
        assert pool.submit(abs, -1).result(30) == 1


def test_a_call_may_fork_and_close_its_streams(cluster, way, capsys):
    def fork(end):
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return end()

    def close():
        for stream in sys.stdin, sys.stdout, sys.stderr:
            stream.close()
        os.closerange(0, 3)

    def die_and_leave_a_child():
        os._exit(9) if os.fork() else time.sleep(600)

    with uemfs.Executor("cpus=1", addr=cluster.socket()) as pool:
        assert list(pool.map(fork, [int, lambda: sys.exit(5), lambda: 1 / 0])) == [0, 5, 1]
        pool.submit(close).result(30)
        assert pool.submit(lambda: sys.stdin.read()).result(30) == ""
        pool.submit(print, "still heard", end="").result(30)
        assert "status 9" in str(pool.submit(die_and_leave_a_child).exception(30))
    assert capsys.readouterr().err.endswith("still heard")


def test_what_is_printed_at_the_start_is_passed_on(cluster, tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text("print('site', flush=True); print('late', end='')")
    wrapper = tmp_path / "python"
    wrapper.write_text(f'#!/bin/sh\nprintf banner\n{sys.executable} "$@"\necho and so goodbye\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with uemfs.Executor("cpus=1", addr=cluster.socket(), python=str(wrapper)) as pool:
        assert pool.submit(abs, -1).result(30) == 1
    said = capsys.readouterr().err
    assert "bannersite\n" in said and "late" in said


def test_futures_end_if_the_worker_never_starts(cluster):
    pool = uemfs.Executor("cpus=1", addr=cluster.socket(), python="/bin/echo")
    with pool, pytest.raises(BrokenExecutor):
        pool.submit(abs, -1).result(30)


@pytest.mark.parametrize(
    "python", ["sys.executable", "os.path.dirname(sys.executable) + '/./python'"]
)
def test_a_worker_imports_only_what_its_caller_would(cluster, tmp_path, python):
    (tmp_path / "data").mkdir()
    for name in "cloudpickle", "traceback", "sitecustomize", "stray":
        (tmp_path / "data" / f"{name}.py").write_text("raise SystemExit('imported')")
    (tmp_path / "beside.py").write_text("def found(): return 'beside'")
    (tmp_path / "main.py").write_text(
        "import beside, importlib.util, os, sys, uemfs\n"
        "os.chdir('data')\n"
        f"with uemfs.Executor('cpus=1', python={python}) as pool:\n"
        "    print(pool.submit(beside.found).result())\n"
        "    print(pool.submit(importlib.util.find_spec, 'stray').result())\n"
    )
    child = cluster.spawn(sys.executable, "main.py", cwd=tmp_path, env={"PYTHONPATH": ":/nowhere"})
    assert finish(child).stdout == "beside\nNone\n"


@pytest.mark.parametrize("end", ["kill", "release", "lose"])
def test_every_future_ends_with_the_job(end):
    with (
        Cluster("name=a cpus=1", mount=False) as cluster,
        uemfs.Executor(addr=cluster.socket()) as pool,
    ):
        pool.submit(int).result()
        futures = [pool.submit(time.sleep, 600) for _ in range(5)]
        eventually(futures[0].running)
        if end == "lose":
            cluster.kill("a")
            cluster.await_info("nodes/a", state="down")
            cluster.write("ctl", "forget a\n")
        else:
            cluster.write(f"proc/{pool.job.id}/ctl", f"{end}\n")
        assert {type(it.exception(30)) for it in futures} == {BrokenExecutor}


def test_every_future_names_the_node_that_was_lost(distant):
    with (
        Cluster("name=a cpus=1", "name=b cpus=1", mount=False) as cluster,
        uemfs.Executor("num=2", addr=cluster.socket()) as pool,
    ):
        futures = [pool.submit(time.sleep, 600) for _ in range(2)]
        eventually(lambda: all(it.running() for it in futures))
        cluster.kill("a")
        cluster.await_info("nodes/a", state="down")
        cluster.write("ctl", "forget a\n")
        causes = [str(it.exception(30)) for it in futures]
        assert all("node a" in it for it in causes), causes
