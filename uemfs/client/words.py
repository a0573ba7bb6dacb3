"""Commands for ctl files. They go as JSON arrays, so that every word arrives as it is."""

import json


def command(*words: str) -> bytes:
    return json.dumps(words).encode() + b"\n"
