"""libfuse, given each request by hand."""

import os
import subprocess

from tests.support.needs import need_fuse
from uemfs.mount import kernel, libfuse


class Watched:
    use_ns = True

    def __init__(self):
        self.asked = []

    def statfs(self, path):
        self.asked.append(path)
        return {}


def test_a_request_that_was_read_before_the_unmount_is_still_served(tmp_path, caplog):
    need_fuse()
    filesystem, buffer = Watched(), memoryview(bytearray(kernel.MAX_REQUEST_BYTES))
    with libfuse.mount(libfuse.load(), filesystem, str(tmp_path)) as mounted:
        mounted.process(kernel.receive(mounted.device, buffer))
        caller = subprocess.Popen(["stat", "--file-system", tmp_path])
        request = kernel.receive(mounted.device, buffer)
    mounted.process(request)
    os.close(mounted.device)
    caller.wait()
    assert (filesystem.asked, caplog.text) == (["/"], "")
