"""The `errors` file. A shell shows only an errno, so the sentence that went with it is kept."""

import errno
import os
import re
import time
from collections import deque
from collections.abc import Sequence

from uemfs.model.names import is_job_id
from uemfs.model.tags import escape

KEPT_ERRORS = 100
MAX_PATH_CHARS = 300
MAX_SENTENCE_CHARS = 1000
REPEAT_S = 0.05  # the kernel looks a name up twice when it fails

_BARE_WORD = re.compile(r"[^=~<>:]*")


class Errors:
    def __init__(self) -> None:
        self._lines: dict[str, deque[tuple[float, str]]] = {}

    def note(self, user: str, action: str, path: Sequence[str], error: OSError) -> None:
        if action == "walk" and path and _is_routine_lookup(path[-1], error):
            return
        sentence = (error.strerror or os.strerror(error.errno or errno.EIO))[:MAX_SENTENCE_CHARS]
        place = f" /{'/'.join(path)}"[:MAX_PATH_CHARS] if path else ""
        line, now = escape(f"{action}{place}: {sentence}"), time.time()
        lines = self._lines.setdefault(user, deque(maxlen=KEPT_ERRORS))
        if not lines or lines[-1][1] != line or now - lines[-1][0] > REPEAT_S:
            lines.append((now, line))

    def text(self, user: str) -> str:
        return "".join(
            f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.localtime(at))} {line}\n"
            for at, line in self._lines.get(user, ())
        )


def _is_routine_lookup(name: str, error: OSError) -> bool:
    """Shells and editors look for such names in every directory."""
    is_word = _BARE_WORD.fullmatch(name) and not is_job_id(name)
    return error.errno == errno.ENOENT and bool(name.startswith(".") or is_word)
