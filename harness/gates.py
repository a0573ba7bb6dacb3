"""Jobs that run until the test lets them end."""

import os
from itertools import count

from harness.waiting import eventually

_numbers = count()


class Gated:
    """A queued job. It ends with the status given to `finish`."""

    def __init__(self, cluster, on="", *settings, **options):
        self._cluster, self._gate = cluster, cluster.scratch / f"gate{next(_numbers)}"
        os.mkfifo(self._gate)
        command = f"sh read status < {self._gate}; exit $status"
        self.id = cluster.start(*settings, command, on=on, directory="queue", **options)

    @property
    def info(self):
        return self._cluster.info(f"proc/{self.id}")

    def running(self, **more):
        self._cluster.await_info(f"proc/{self.id}", state="running", **more)
        return self

    def waiting(self):
        """Its `info`, once the queue has it."""
        return eventually(lambda: self.info, lambda info: "estimated_start" in info)

    def finish(self, status=0):
        self.running()
        self._gate.write_text(f"{status}\n")

    def end(self, status=0):
        self.finish(status)
        assert self._cluster.wait(self.id) == status
