"""What the client tells every rank, in a variable of the job's environment."""

import errno
import json
import os
from typing import NamedTuple, Self

from uemfs.push.plan import Stage
from uemfs.push.records import Records

VARIABLE = "UEM_PUSH"
FORMAT = 1
MAX_BYTES = 127 << 10  # Linux allows a variable 128 KiB


def bytes_of(text: str) -> bytes:
    """Text is held as UTF-8 whatever the locale, so that it is the same bytes on every node."""
    return text.encode(errors="surrogateescape")


def text_of(word: str) -> str:
    """A word of our command line, as such text."""
    return os.fsencode(word).decode(errors="surrogateescape")


class PipelineSpec(NamedTuple):
    stages: list[Stage]
    records: Records
    functions: str  # the script's, for each stage's shell
    arguments: list[str]  # from $0 on
    directory: str  # the caller's; empty for the user's home

    def packed(self) -> str:
        # The job's own %{rank} and %{size} are not those of a stage.
        text = json.dumps([FORMAT, *self]).replace("%", r"\u0025")
        if len(text) > MAX_BYTES:
            raise OSError(
                errno.E2BIG,
                f"a pipeline, its arguments and its record module may have {MAX_BYTES >> 10} KiB;"
                " install a larger module on the nodes",
            )
        return text

    @classmethod
    def unpack(cls, text: str) -> Self:
        version, *fields = json.loads(text)
        if version != FORMAT:
            raise ValueError("this node's uemfs cannot run pipelines of the caller's version")
        stages, records, *rest = fields
        return cls([Stage(*it) for it in stages], Records(*records), *rest)
