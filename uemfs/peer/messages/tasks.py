"""To a job's home, about its task list."""

from typing import Literal

from uemfs.peer.messages.node import Chunk
from uemfs.peer.requests import Request

TaskText = Literal["tasks", "results", "details", "failed"]


class WriteTasks(Request[int]):
    """Add to the list, and hear its size. With no data, only make the job a list, if it can be."""

    tag = "WriteTasks"
    job: str
    data: bytes
    apart: bool = False  # it neither goes on with an unfinished line, nor may leave one


class EndTasks(Request[None]):
    tag = "EndTasks"
    job: str
    size: int  # if the list is any shorter, a write was lost


class ReadTasks(Request[Chunk]):
    """With `follow` it waits, and there is no data only at the end."""

    tag = "ReadTasks"
    job: str
    name: TaskText
    offset: int
    count: int
    follow: bool = False
