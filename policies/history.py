"""What ended jobs say about their users."""

from math import exp, log

from uemfs.policies.waiting import Job

SHARE_HALF_LIFE_S = 7 * 86400
_DECAY_PER_S = log(2) / SHARE_HALF_LIFE_S
_NEWEST_WEIGHT = 0.5  # users repeat themselves in bursts, so the last run counts the most
_SHORTEST_S = 0.001
_MOST_KINDS = 50_000


class History:
    """A summary that is rebuilt by adding the same jobs again, in the order that they ended."""

    def __init__(self) -> None:
        self._unread: list[tuple[Job, float, float]] = []  # costs nothing until someone asks
        self._log_runs: dict[str, float] = {}  # moving means, by user and by kind of job
        self._usage: dict[str, tuple[float, float]] = {}  # user: (CPU seconds, as of when)
        self._total = (0.0, 0.0)

    def add(self, job: Job, run: float, ended: float) -> None:
        self._unread.append((job, run, ended))

    def predicted_run(self, job: Job) -> float:
        """Seconds that jobs of its kind took lately, or else its user's; at most its limit."""
        if self._unread:
            self.digest()
        mean = self._log_runs.get(job.kind)
        if mean is None:
            mean = self._log_runs.get(job.user)
        return job.limit if mean is None else min(exp(mean), job.limit)

    def share(self, user: str) -> float:
        """The user's part, from 0 to 1, of the CPU time used lately."""
        if self._unread:
            self.digest()
        total, latest = self._total
        return _decayed(self._usage.get(user, (0.0, latest)), latest) / total if total else 0.0

    def digest(self) -> None:
        """Fold the added jobs into the summary. Do it before pickling, to keep that small."""
        for job, run, ended in self._unread:
            newest = log(max(run, _SHORTEST_S))
            for key in job.kind, job.user:
                mean = self._log_runs.pop(key, newest)
                self._log_runs[key] = mean + _NEWEST_WEIGHT * (newest - mean)
            used, ended = job.size * run, max(ended, self._total[1])
            earlier = self._usage.get(job.user, (0.0, ended))
            self._usage[job.user] = (_decayed(earlier, ended) + used, ended)
            self._total = (_decayed(self._total, ended) + used, ended)
        self._unread.clear()
        if len(self._log_runs) > _MOST_KINDS:  # those not seen for longest are forgotten
            self._log_runs = dict(list(self._log_runs.items())[_MOST_KINDS // 2 :])


def _decayed(usage: tuple[float, float], now: float) -> float:
    amount, then = usage
    return amount * exp((then - now) * _DECAY_PER_S)
