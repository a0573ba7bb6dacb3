"""A plan as a graph for people."""

from uemfs.model.units import format_count
from uemfs.push.plan import FAN_IN, FAN_OUT, HASH, PIPE, PipelinePlan
from uemfs.push.records import Format, Records


def graph(plan: PipelinePlan, records: Records) -> list[str]:
    """A line for each stage, and between them one for the links."""
    format = Format(records)
    lines = []
    for index, stage in enumerate(plan.stages):
        if index:
            links = [it for it in plan.links if it.receiver.stage == index and not it.is_back_link]
            splices = sum(1 for it in links if it.to_fd)
            kinds = {"splice": splices, "local pipe": len(links) - splices}
            counts = " and ".join(format_count(n, kind) for kind, n in kinds.items() if n)
            meaning = _meaning(stage.operator, records, format)
            lines.append(f"  {stage.operator:<3}  {meaning}: {counts}")
        ranks = sorted({plan.rank_of[it] for it in plan.members(index)})
        place = f"rank{'s' * (len(ranks) > 1)} {','.join(map(str, ranks))}"
        members = format_count(stage.width, "member")
        lines.append(f"stage {index + 1}: {stage.title}  [{members}, {place}]")
    return lines


def _meaning(operator: str, records: Records, format: Format) -> str:
    key = f"field {records.field}" if records.field else "the whole record"
    return {
        PIPE: "pipe",
        FAN_OUT: "fan-out",
        FAN_IN: f"fan-in, merged by {records.module}" if format.merge else "fan-in",
        HASH: f"hash pipe on {f'the key of {records.module}' if format.key else key}",
    }[operator]
