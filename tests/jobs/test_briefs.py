"""What a home remembers of ended jobs without replaying them."""

import pytest

from uemfs.jobs.home import RECENT_JOBS


def test_wait_follows_jobs_that_have_left_their_homes_memory(cluster, tmp_path):
    with cluster.connect() as api:
        again, released = api.submit(["test", "-e", tmp_path / "made"]), api.submit(["false"])
        assert (again.wait(), released.wait()) == (1, 1)
        for _ in range(RECENT_JOBS):
            api.submit(["true"], on="gate=shut").kill()
        assert (again.wait(), released.wait()) == (1, 1)
        (tmp_path / "made").touch()
        again.requeue()
        released.release()
        assert again.wait() == 0
        with pytest.raises(FileNotFoundError):
            released.wait()
