"""Output that a leaving node sends to its registry, with a stand-in for the link between them."""

import shutil
from types import SimpleNamespace

import pytest

from tests.node.test_shares import MIB, disk  # noqa: F401
from uemfs.daemon.provided.output_archive import OutputArchive, send
from uemfs.node.running.files import MemberFiles


class Link:
    def __init__(self, directory):
        self._handlers = OutputArchive(self, directory, 1 << 60, check=lambda node: None).handlers()

    async def call(self, server, request):
        await self._handlers[type(request)](request, SimpleNamespace(server="n1"))


async def test_one_users_output_leaves_room_and_holds_up_no_other(disk, tmp_path_factory):  # noqa: F811
    spools, link = tmp_path_factory.mktemp("members"), Link(disk)
    for key, size in {"flood": 34 * MIB, "small": MIB, "other": 20 * MIB}.items():
        files = MemberFiles(str(spools), key)
        for path, data in (files.spool(0), b"x" * size), (files.record, b"record"):
            with open(path, "wb") as file:
                file.write(data)
    with pytest.raises(OSError, match="the output of ann has filled their share"):
        await send(link, "root", str(spools), {"ann": ["flood", "small"], "bob": ["other"]})
    kept = {it.name: it.stat().st_size for it in disk.glob("estate/*/n1/*.stdout")}
    assert kept == {"small.stdout": MIB, "other.stdout": 20 * MIB}
    assert shutil.disk_usage(disk).free > 8 * MIB
