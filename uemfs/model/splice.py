"""A pipe from a descriptor of one job to a descriptor of another."""

from typing import Literal

import msgspec

MAX_DESCRIPTOR = 1023
BROKEN = "its splice from"  # in the reason of a job that fails for that


class End(msgspec.Struct, frozen=True, omit_defaults=True):
    job: str
    descriptor: int
    rank: int | None = None  # None, at both ends: each member is joined to that of its rank

    def __str__(self) -> str:
        member = self.job if self.rank is None else f"{self.job}/{self.rank}"
        return f"descriptor {self.descriptor} of {member}"

    @property
    def stream(self) -> Literal["stdout", "stderr"]:
        return "stderr" if self.descriptor == 2 else "stdout"

    def overlaps(self, other: "End") -> bool:
        is_same = self.descriptor == other.descriptor and self.job == other.job
        return is_same and (self.rank == other.rank or None in (self.rank, other.rank))


class Splice(msgspec.Struct, frozen=True, omit_defaults=True):
    """A splice, seen from the job at its `near` end."""

    near: End
    far: End
    is_input: bool
    reader: str  # the user whose job receives

    def of(self, rank: int) -> "Splice":
        """The same splice, seen from one member."""
        if self.near.rank is not None:
            return self
        near, far = (msgspec.structs.replace(end, rank=rank) for end in (self.near, self.far))
        return Splice(near, far, self.is_input, self.reader)


class LateSplice(msgspec.Struct, frozen=True, omit_defaults=True):
    """The sender's stored output as the rest of the receiver's input. Only the receiver has it."""

    sender: End  # with no rank, the job's own `stdout` or `stderr`, unless `is_by_rank`
    receiver: End
    is_by_rank: bool = False
    run: int = 0  # of the sender; another would replace its output

    def of(self, rank: int) -> "LateSplice":
        """The same splice, seen from one member."""
        if not self.is_by_rank:
            return self
        sender = msgspec.structs.replace(self.sender, rank=rank)
        return LateSplice(sender, self.receiver, False, self.run)
