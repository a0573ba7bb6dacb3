"""Python functions on a cluster, behind the interface of concurrent.futures."""
