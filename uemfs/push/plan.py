"""Which member of which stage runs on which rank of the job, and the links between them.

The client and every rank work this out alike, from the stages and the number of ranks.
"""

import errno
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

PIPE, FAN_OUT, FAN_IN, HASH = "|", "|<", ">|", ">|<"

MAX_WIDTH = 500  # of one stage; a rank has 1,021 descriptors for splices
MAX_LINKS = 2048
MAX_DESCRIPTOR = 1023

_FIRST_DESCRIPTOR = 3
_SHOWN_CHARS = 60


class Stage(NamedTuple):
    operator: str  # how it is joined to the one before
    width: int  # its number of members; 0 until `widened`, if the script does not say
    command: str
    line: int

    @property
    def title(self) -> str:
        first, _, rest = self.command.partition("\n")
        return f"{first[:_SHOWN_CHARS]} ..." if rest or len(first) > _SHOWN_CHARS else first


class StageMember(NamedTuple):
    stage: int
    number: int


class StageLink(NamedTuple):
    """Between ranks it is a splice of these descriptors. Within one, they are 0.

    A back link carries nothing. It goes from the last stage to a member that feeds a hash
    pipe, and closes when the pipeline's output is complete.
    """

    sender: StageMember
    receiver: StageMember
    from_fd: int = 0
    to_fd: int = 0

    @property
    def is_back_link(self) -> bool:
        return self.receiver.stage < self.sender.stage


def widened(stages: Sequence[Stage], default: int) -> list[Stage]:
    """Give each stage its width, and gather the output of a last one that is fanned out."""
    result: list[Stage] = []
    for stage in stages:
        if stage.operator in (FAN_OUT, HASH):
            result.append(stage._replace(width=stage.width or default))
        else:
            goes_on = result and stage.operator == PIPE
            result.append(stage._replace(width=result[-1].width if goes_on else 1))
    if result[-1].width > 1:
        result.append(Stage(FAN_IN, 1, "cat", result[-1].line))
    return result


class PipelinePlan:
    """The last stage is on rank 0. Raises E2BIG if there are too many links."""

    def __init__(self, stages: Sequence[Stage], ranks: int) -> None:
        self.stages, self.ranks = stages, ranks
        self.rank_of: dict[StageMember, int] = {}
        first = 0
        for index, stage in reversed(list(enumerate(stages))):
            self.rank_of |= {it: (first + it.number) % ranks for it in self.members(index)}
            if stage.width == 1 or stage.operator != PIPE:  # or each member stays with its feeder
                first += stage.width
        self.links: list[StageLink] = []
        taken: Counter[int] = Counter()
        for link in self._connections():
            source, target = self.rank_of[link.sender], self.rank_of[link.receiver]
            if source != target:
                from_fd, to_fd = (_FIRST_DESCRIPTOR + taken[it] for it in (source, target))
                link = link._replace(from_fd=from_fd, to_fd=to_fd)
                taken.update((source, target))
            self.links.append(link)
            if len(self.links) > MAX_LINKS or max(link.from_fd, link.to_fd) > MAX_DESCRIPTOR:
                raise OSError(
                    errno.E2BIG,
                    f"the pipeline is too big: it may have {MAX_LINKS} links between members,"
                    f" and {MAX_DESCRIPTOR - 2} that enter or leave one node; a hash pipe from"
                    " N members to M has N x M",
                )

    def members(self, stage: int) -> list[StageMember]:
        return [StageMember(stage, number) for number in range(self.stages[stage].width)]

    def name_of(self, member: StageMember) -> str:
        stage = self.stages[member.stage]
        which = f", member {member.number} of {stage.width}" if stage.width > 1 else ""
        return f"stage {member.stage + 1} ({stage.title}){which}"

    def _connections(self) -> Iterator[StageLink]:
        for index, stage in list(enumerate(self.stages))[1:]:
            for sender in self.members(index - 1):
                alone = [StageMember(index, sender.number)]
                for receiver in alone if stage.operator == PIPE else self.members(index):
                    yield StageLink(sender, receiver)
                if stage.operator == HASH and stage.width > 1:
                    yield StageLink(StageMember(len(self.stages) - 1, 0), sender)
