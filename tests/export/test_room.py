"""One user's staged files leave room on the node's disk."""

import shutil
import stat

import pytest

from tests.node.test_shares import disk  # noqa: F401
from uemfs.export.manifest import ManifestEntry, digest_of
from uemfs.export.node.cache import BlockCache
from uemfs.export.node.scratch import Scratch

BLOCK_BYTES = 1 << 19


def test_the_largest_stage_and_its_cache_leave_a_quarter_free(disk):  # noqa: F811
    free = shutil.disk_usage(disk).free
    with pytest.raises(OSError, match="half of the node's free disk"):
        Scratch(disk / "jobs/large").lay_out([ManifestEntry(b"/a", stat.S_IFREG, 0, free // 2 + 1)])
    scratch, cache = Scratch(disk / "jobs/fits"), BlockCache(disk / "blocks", 1 << 30)
    scratch.lay_out([entry := ManifestEntry(b"/a", stat.S_IFREG, 0, free // 2)])
    for number, offset in enumerate(range(0, entry.size, BLOCK_BYTES)):
        block = bytes([number]) * BLOCK_BYTES
        cache.put(digest_of(block), block)
        scratch.write(entry, offset, block)
    assert cache.get(digest_of(block)) and shutil.disk_usage(disk).free > free / 4
