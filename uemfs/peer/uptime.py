"""A clock that advances only while this daemon runs, for timing how long others are away.

A daemon that is stopped, swapped out or stalled hears nobody, so that time is not their silence.
A timer that waits for one of these times may fire early: look at the clock again when it does.
"""

import math
import time

LONGEST_GAP_S = 1.0  # between two ticks; what is over was not spent running

_ticked_at = math.inf  # on the monotonic clock
_missed_s = 0.0
_last_gap_s = 0.0


def now() -> float:
    """Seconds from an arbitrary start. Do not compare them with those of another clock."""
    return min(time.monotonic(), _ticked_at + LONGEST_GAP_S) - _missed_s


def has_just_resumed() -> bool:
    """Then a message that is read now may have arrived long ago."""
    return max(_last_gap_s, time.monotonic() - _ticked_at) > 2 * LONGEST_GAP_S


def tick() -> None:
    """The event loop is running. The mesh calls this twice a second."""
    global _ticked_at, _missed_s, _last_gap_s
    moment = time.monotonic()
    _last_gap_s = max(0.0, moment - _ticked_at)
    _missed_s += max(0.0, _last_gap_s - LONGEST_GAP_S)
    _ticked_at = moment


def stop() -> None:
    """No more ticks will come. Until one does, all time counts."""
    global _ticked_at, _last_gap_s
    tick()
    _ticked_at, _last_gap_s = math.inf, 0.0
