"""What the job gives one member, and how much of that the guest gets."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

from uemfs.model.units import format_size
from uemfs.vm.spec import VmSpec

MIB = 1 << 20
DEFAULT_MEM = 512 * MIB
LEAST_MEM = 32 * MIB
# The job's limit covers QEMU and this program too, and page tables that grow with the guest.
OVERHEAD = 96 * MIB
PAGE_TABLE_DIVISOR = 128


class VmResources(NamedTuple):
    cpus: int
    mem: int  # 0: none is reserved
    facts: dict[str, str]  # the values of %{rank} and the other placeholders

    @classmethod
    def of(cls, environment: Mapping[str, str]) -> Self:
        defaults = {"rank": "0", "size": "1", "node": "", "job": "", "mac": "52:54:00:12:34:56"}
        facts = {key: environment.get(f"UEM_{key.upper()}", it) for key, it in defaults.items()}
        return cls(int(environment.get("UEM_CPUS", 1)), int(environment.get("UEM_MEM", 0)), facts)

    def guest_mib(self, machine: VmSpec) -> int:
        if not self.mem:
            return -(-(machine.mem or DEFAULT_MEM) // MIB)
        left = self.mem - OVERHEAD - self.mem // PAGE_TABLE_DIVISOR
        if left < LEAST_MEM:
            raise ValueError(
                f"{format_size(self.mem)} of memory leaves too little for a guest, since QEMU"
                f" needs {format_size(OVERHEAD)} itself; ask for mem=256M or more for each"
            )
        return left // MIB

    def fits_topology(self, machine: VmSpec) -> bool:
        return math.prod(machine.cpu.topology.values()) == self.cpus

    def shortfalls(self, machine: VmSpec) -> Iterator[str]:
        """Where the guest gets less than its description asks for."""
        if machine.cpus > self.cpus:
            yield f"the guest gets {self.cpus} of its {machine.cpus} CPUs; ask for them with cpus="
        if machine.cpu.topology and not self.fits_topology(machine):
            yield f"the <topology> is left out, since it is not one of {self.cpus} CPUs"
        if machine.mem > (given := self.guest_mib(machine) * MIB):
            asked = format_size(machine.mem)
            yield f"the guest gets {format_size(given)} of its {asked}; ask for more with mem="
