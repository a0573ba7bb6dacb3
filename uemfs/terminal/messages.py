"""What a job's home tells its nodes about terminals."""

from uemfs.peer.messages.node import ShepherdRequest


class Resize(ShepherdRequest):
    tag = "Resize"
    rows: int
    columns: int
