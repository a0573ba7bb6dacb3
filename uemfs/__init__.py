"""A compute cluster as a file tree. `connect()` is the way in."""

TYPE_CHECKING = False  # spares `uem run` the import of typing
if TYPE_CHECKING:
    from uemfs.client.cluster import Cluster, Result, connect
    from uemfs.client.job import Job

__all__ = ["Cluster", "Job", "Result", "connect"]

if not TYPE_CHECKING:

    def __getattr__(name):
        """Load the API on first use: daemons and commands pass through this package too."""
        if name not in __all__:
            raise AttributeError(f"module 'uemfs' has no attribute {name!r}")
        from uemfs.client import cluster

        return getattr(cluster, name)

    def __dir__():
        return [*globals(), *__all__]
