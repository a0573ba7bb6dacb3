"""A pipe from a descriptor of one job to a descriptor of another."""

import msgspec

MAX_DESCRIPTOR = 1023


class End(msgspec.Struct, frozen=True, omit_defaults=True):
    job: str
    descriptor: int
    rank: int | None = None  # None, at both ends: each member is joined to that of its rank

    def __str__(self) -> str:
        member = self.job if self.rank is None else f"{self.job}/{self.rank}"
        return f"descriptor {self.descriptor} of {member}"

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
