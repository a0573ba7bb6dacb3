"""The texts of 9P2000's errors, beside the module in which Linux looks them up."""

import errno
import lzma
import os

import pytest

from harness.guest import kernel
from uemfs.ninep.errors import plain_text


@pytest.mark.timeout(600)
def test_linux_knows_every_text(needs_qemu):
    (module,) = (kernel().parents[1] / "lib/modules").rglob("9pnet.ko*")
    code = lzma.decompress(module.read_bytes()) if module.suffix == ".xz" else module.read_bytes()
    for number in errno.errorcode:
        assert plain_text(number).encode() + b"\0" in code, errno.errorcode[number]
        if b"\0%s\0" % os.strerror(number).encode() in code:
            assert plain_text(number) == os.strerror(number)


def test_errors_that_linux_lacks_stay_apart():
    numbers = errno.ESRCH, errno.ECANCELED, errno.ESTALE, errno.ENOENT, errno.EIO, errno.EINTR
    assert len(set(map(plain_text, numbers))) == len(numbers)
