"""The variables through which a job is given its GPUs, and no others."""

import os
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

CUDA, ROCR, HIP = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
LEVEL_ZERO, OPENCL = "ZE_AFFINITY_MASK", "GPU_DEVICE_ORDINAL"
# The values that a caller has for these name the GPUs of its own host.
GPU_VARIABLES = (CUDA, ROCR, HIP, LEVEL_ZERO, OPENCL)

Vendor = Literal["nvidia", "amd", "unknown"]

_ID = re.compile(r"\d|GPU-|MIG-")  # unlike -1 and NoDevFiles, which mean none


class Gpus(NamedTuple):
    vendor: Vendor
    ids: tuple[str, ...]

    def at_least(self, count: int) -> "Gpus":
        """With more than were detected, for a node that was declared or granted so many."""
        if count <= len(self.ids):
            return self
        order = (ROCR, HIP, CUDA) if self.vendor == "amd" else GPU_VARIABLES
        given = listed(next(filter(None, map(os.environ.get, order)), ""))
        if len(given) >= count and all(map(_ID.match, given)):
            return self._replace(ids=tuple(given))
        numbers = (str(it) for it in range(len(self.ids), 2 * count) if str(it) not in self.ids)
        return self._replace(ids=(*self.ids, *numbers)[:count])

    def variables(self, positions: Sequence[int]) -> dict[str, str]:
        # A job that an earlier daemon placed may hold a GPU that has gone since.
        ids = ",".join(self.ids[it] if it < len(self.ids) else str(it) for it in positions)
        if self.vendor == "nvidia" or (self.vendor == "unknown" and not self.ids):
            return {CUDA: ids}
        # HIP counts among those that ROCR leaves, and reads CUDA's variable if its own is empty.
        renumbered = ",".join(map(str, range(len(positions))))
        if self.vendor == "amd":
            return {ROCR: ids, HIP: renumbered, CUDA: renumbered}
        return {ROCR: ids, HIP: renumbered, CUDA: ids} | ({LEVEL_ZERO: ids} if ids else {})

    def divided(self, positions: Sequence[int], slots: int) -> tuple[dict[str, str], ...]:
        """The variables for each slot of a task list. Slots share GPUs if there are too few."""
        count = len(positions)
        starts = [slot * count // slots for slot in range(slots + 1)]
        if count >= slots:
            return tuple(self.variables(positions[start:end]) for start, end in pairwise(starts))
        return tuple(self.variables([positions[slot % count]]) for slot in range(slots) if count)


def listed(value: str) -> list[str]:
    return [name.strip() for name in value.split(",")] if value else []
