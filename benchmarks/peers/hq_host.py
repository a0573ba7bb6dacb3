"""HyperQueue's server, one worker and a client, timing what standard input asks for.

`launchers.py` runs this in a network of its own. HyperQueue's PyPI package has no `hq` program,
only a server and workers that are threads of a Python process and fork it for every task. That
process is kept as small as it can be, yet a real `hq worker` is likely faster.
"""

import json
import subprocess
import sys
import tempfile
import time

import hyperqueue

_SERVER = """
import sys
sys.path.insert(0, sys.argv[1])
import hyperqueue as extension
cluster = extension.cluster_start(sys.argv[2])
cluster.add_worker(int(sys.argv[3]))
print(flush=True)
sys.stdin.read()
"""


class _Unfinished(Exception):
    pass


def _look(jobs: dict[int, dict[str, int]]) -> None:
    if not all(state["completed"] for state in jobs.values()):
        raise _Unfinished


def _wait(client: hyperqueue.Client, ids: list[int], poll_s: float) -> None:
    """Its own wait looks once a second, which would hide its speed."""
    while True:
        try:
            if client.connection.wait_for_jobs(ids, _look):
                raise RuntimeError("a task failed")
            return
        except _Unfinished:
            time.sleep(poll_s)


def _time(
    client: hyperqueue.Client, argv: list[str], jobs: int, tasks: int, poll_s: float
) -> float:
    job = hyperqueue.Job()
    for _ in range(tasks):
        job.program(argv, stdout=None, stderr=None)
    began = time.perf_counter()
    ids = [client.submit(job).id for _ in range(jobs)]
    _wait(client, ids[-1:], poll_s)  # asking after all of them each time would slow its server
    if jobs > 1:
        _wait(client, ids, poll_s)
    return time.perf_counter() - began


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        lean = [sys.executable, "-I", "-S", "-c", _SERVER, *hyperqueue.__path__, directory]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([*lean, sys.argv[1]], cwd=directory, **pipes) as server:
            server.stdout.readline()
            client = hyperqueue.Client(directory)
            for line in sys.stdin:
                print(_time(client, *json.loads(line)), flush=True)
            server.kill()


if __name__ == "__main__":
    main()
