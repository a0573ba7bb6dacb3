"""Where a pipeline's stages run, on a node that may fallback_reason the caller's directory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from uemfs.push.member import complain
from uemfs.push.spec import bytes_of


@contextmanager
def working_in(path: str) -> Iterator[str]:
    """Yields why it is an empty directory instead, if it is. In any other, `rm *` could do harm."""
    try:
        os.chdir(bytes_of(path or "."))
        fallback_reason = ""
    except OSError as error:
        node = os.environ["UEM_NODE"]
        fallback_reason = (
            f"{node} cannot enter {path} ({error.strerror}); --export would show it there"
        )
    if not fallback_reason:
        yield ""
        return
    from tempfile import mkdtemp  # slow to import

    os.chdir(substitute := mkdtemp(prefix="uem-push-"))
    try:
        yield fallback_reason
    finally:
        if os.listdir(substitute):
            complain(f"the stages' files are in {substitute}, since {fallback_reason}")
        else:
            os.rmdir(substitute)
