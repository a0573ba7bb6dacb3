"""Runs in the daemons of test_slow_home.py, and simulates reading a large state."""

import time

from uemfs.jobs.storage.store import JobStore

READING_S = 4


def _slowly(self, function=JobStore.unfinished):
    numbers = function(self)
    if numbers:
        time.sleep(READING_S)
    return numbers


JobStore.unfinished = _slowly
