"""Waiting for jobs in a coroutine."""

import asyncio
import threading

import pytest

from harness.waiting import eventually


def test_jobs_and_sets_can_be_awaited_and_given_up(cluster, tmp_path):
    script = f"until test -e {tmp_path}/go; do sleep 0.05; done; exit $0"

    async def main(api):
        jobs = [api.submit(["sh", "-c", script, str(n)], name="awaited") for n in (0, 3)]
        before = set(threading.enumerate())
        for waiting in jobs[0], api.wait_async("name=awaited"):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(waiting, 0.1)
        eventually(lambda: set(threading.enumerate()) <= before)
        asyncio.get_running_loop().call_later(0.05, (tmp_path / "go").touch)
        assert await asyncio.gather(*jobs, api.wait_async("name=awaited")) == [0, 3, 3]
        jobs[0].release()
        with pytest.raises(FileNotFoundError):
            await jobs[0]

    with cluster.connect() as api:
        asyncio.run(main(api))
