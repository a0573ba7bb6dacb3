"""joblib's batches as calls of an Executor."""

from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

from joblib.parallel import AutoBatchingMixin, ParallelBackendBase


class JoblibBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(self, pool: Executor, size: int) -> None:
        super().__init__(nesting_level=0)
        self._pool, self._size = pool, size
        # joblib submits ahead, so a thread for each running batch keeps their number to `n_jobs`.
        self._threads: ThreadPoolExecutor | None = None
        self._n_jobs = size

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs cannot be 0; -1 means all the workers")
        if n_jobs and n_jobs > 0:
            return n_jobs
        return max(self._size + 1 + (n_jobs or -1), 2)  # with 1, joblib would make the calls itself

    def configure(self, n_jobs: int | None = -1, parallel: Any = None, **_: Any) -> int:
        self.parallel, self._n_jobs = parallel, self.effective_n_jobs(n_jobs)
        return self._n_jobs

    def submit(
        self, func: Callable[[], Any], callback: Callable[[Future[Any]], None] | None = None
    ) -> Future[Any]:
        self._threads = self._threads or ThreadPoolExecutor(self._n_jobs)
        future = self._threads.submit(lambda: self._pool.submit(func).result())
        if callback:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        """Batches that have begun run to their end."""
        threads, self._threads = self._threads, None
        if threads:
            threads.shutdown(wait=False, cancel_futures=True)

    def terminate(self) -> None:
        threads, self._threads = self._threads, None
        if threads:
            threads.shutdown(wait=False)
        self.reset_batch_stats()
