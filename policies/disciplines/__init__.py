"""Queue disciplines, and all that one needs to import. See docs/admin/writing-policies.md."""

from collections.abc import Callable, Mapping

from uemfs.policies.history import History
from uemfs.policies.machine import Machine
from uemfs.policies.parameters import Parameter
from uemfs.policies.waiting import Job, Waiting

__all__ = ["Decide", "History", "Job", "Machine", "Parameter", "Values", "Waiting"]

Values = Mapping[str, float]
Decide = Callable[[float, Waiting, Machine, History, Values], None]
