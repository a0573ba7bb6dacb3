"""libfuse, given each request by hand."""

import os
import subprocess
from contextlib import ExitStack
from unittest.mock import patch

from harness.needs import need_fuse
from uemfs.fuse import kernel
from uemfs.mount import libfuse


class Watched:
    use_ns = True

    def __init__(self):
        self.asked = []

    def statfs(self, path):
        self.asked.append(path)
        return {}


@patch.dict(os.environ)  # loading sets FUSE_LIBRARY_PATH
def test_a_request_that_was_read_before_the_unmount_is_still_served(tmp_path, caplog):
    need_fuse()
    filesystem, buffer = Watched(), memoryview(bytearray(kernel.MAX_REQUEST_BYTES))
    with ExitStack() as later:
        with libfuse.mount(libfuse.load(), filesystem, str(tmp_path)) as mounted:
            later.enter_context(subprocess.Popen(["stat", "--file-system", tmp_path]))
            later.callback(os.close, mounted.device)  # which alone frees the caller
            mounted.process(kernel.receive(mounted.device, buffer))
            statfs = kernel.receive(mounted.device, buffer)
        mounted.process(statfs)
    assert (filesystem.asked, caplog.text) == (["/"], "")
