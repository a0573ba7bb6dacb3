"""A compute cluster as a file tree. `connect()` is the way in."""

TYPE_CHECKING = False  # spares `uem run` the import of typing
if TYPE_CHECKING:
    from uemfs.client.cluster import Cluster, Result, connect
    from uemfs.client.executor.pool import Executor
    from uemfs.client.job import Job
    from uemfs.client.own import figure, progress, share

__all__ = ["Cluster", "Executor", "Job", "Result", "connect", "figure", "progress", "share"]

if not TYPE_CHECKING:

    def __getattr__(name):
        """Load the API on first use: daemons and commands pass through this package too."""
        if name not in __all__:
            raise AttributeError(f"module 'uemfs' has no attribute {name!r}")
        from importlib import import_module

        modules = dict.fromkeys(("figure", "progress", "share"), "own")
        module = "executor.pool" if name == "Executor" else modules.get(name, "cluster")
        return getattr(import_module(f"uemfs.client.{module}"), name)

    def __dir__():
        return [*globals(), *__all__]
