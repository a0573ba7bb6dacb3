"""Which jobs have been kept for long enough. Their ends are dated by a clock that can be set."""

import math
import time

JUMP_S = 1.0


class Retention:
    def __init__(self, retention_s: float) -> None:
        self._retention_s = retention_s
        self._offset_s = math.inf  # of the wall clock from the monotonic one
        self._taken_at = 0.0

    def cutoff(self) -> float:
        """Unix time. A jump forward counts only once the jobs before it have had their time."""
        now = time.monotonic()
        offset_s = time.time() - now
        if offset_s < self._offset_s + JUMP_S or now > self._taken_at + self._retention_s:
            self._offset_s, self._taken_at = offset_s, now
        return now + self._offset_s - self._retention_s
