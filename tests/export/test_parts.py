"""The cache, the manifest, the choice of architecture, and finding the verbs in a ctl's text."""

import os
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from harness.waiting import eventually
from uemfs.client.ctl_filter import CtlFilter
from uemfs.export import manifest, wire
from uemfs.export.caller.programs import terms_for
from uemfs.export.caller.staged_files import StagedFiles
from uemfs.export.manifest import ManifestEntry, digest_of
from uemfs.export.node.cache import BlockCache
from uemfs.export.node.scratch import Scratch

FILE, LINK = stat.S_IFREG | 0o644, stat.S_IFLNK | 0o777


def test_the_cache_drops_what_was_used_longest_ago_also_after_a_restart(tmp_path):
    blocks = [bytes([it]) * 10_000 for it in range(5)]
    cache = BlockCache(tmp_path, 30_000)
    for block in blocks[:3]:
        cache.put(digest_of(block), block)
    assert cache.get(digest_of(blocks[0]))
    cache.put(digest_of(blocks[3]), blocks[3])
    assert [bool(cache.get(digest_of(it))) for it in blocks[:4]] == [True, False, True, True]
    BlockCache(tmp_path, 30_000).put(digest_of(blocks[4]), blocks[4])
    assert sum(it.stat().st_size for it in tmp_path.iterdir()) == 30_000


def test_a_damaged_block_counts_as_absent(tmp_path):
    cache, digest = BlockCache(tmp_path, 1 << 20), digest_of(b"block")
    cache.put(digest, b"block")
    (tmp_path / digest.hex()).write_bytes(b"black")
    assert cache.get(digest) is None


@pytest.mark.parametrize(
    "entries",
    [
        [ManifestEntry(b"/a/../../etc/passwd", FILE, 0)],
        [ManifestEntry(b"relative", FILE, 0)],
        [ManifestEntry(b"/", stat.S_IFDIR, 0)],
        [ManifestEntry(b"/a", LINK, 0, 0, b"/etc"), ManifestEntry(b"/a/b/passwd", FILE, 0)],
        [ManifestEntry(b"/a/passwd", FILE, 0), ManifestEntry(b"/a", LINK, 0, 0, b"/etc")],
        [ManifestEntry(b"/disk", stat.S_IFBLK | 0o666, 0)],
        [ManifestEntry(b"/a", FILE, 0, 10, b"too short")],
    ],
)
def test_a_manifest_that_leads_astray_is_refused(entries):
    with pytest.raises(OSError, match=r"malformed|beneath"):
        manifest.decode(manifest.encode(entries))


def test_a_staged_link_finds_no_way_to_other_users_files(tmp_path):
    BlockCache(tmp_path / "borrowed/blocks/of-user", 1 << 20).put(digest_of(b"block"), b"block")
    Scratch(tmp_path / "borrowed/job").lay_out([])
    for closed in "borrowed", "borrowed/blocks/of-user":
        assert stat.S_IMODE((tmp_path / closed).stat().st_mode) == 0o700


def test_nothing_stays_of_a_copy_that_is_deleted_while_it_is_made(tmp_path):
    scratch = Scratch(tmp_path / "job")
    entries = [ManifestEntry(b"/a/%d" % it, FILE, 0) for it in range(20_000)]
    with ThreadPoolExecutor() as threads:
        threads.submit(scratch.lay_out, entries)
        eventually((tmp_path / "job/tree/a").exists)
        scratch.delete()
    scratch.lay_out(entries)
    assert not any(tmp_path.iterdir())


def test_staged_files_give_only_their_own_blocks_and_only_as_they_were(tmp_path):
    (tmp_path / "staged").write_bytes(b"one")
    (tmp_path / "other").write_bytes(b"two")
    staged = StagedFiles([str(tmp_path / "staged")])
    eventually(lambda: staged.answer(wire.CONTENTS, b""))
    assert staged.answer(wire.BLOCK, digest_of(b"one")) == b"one"
    with pytest.raises(FileNotFoundError):
        staged.answer(wire.BLOCK, digest_of(b"two"))
    (tmp_path / "staged").write_bytes(b"uno")
    with pytest.raises(OSError, match="has changed"):
        staged.answer(wire.BLOCK, digest_of(b"one"))


def test_a_binary_asks_for_its_architecture_and_a_script_for_none(tmp_path):
    assert os.uname().machine in terms_for(sys.executable).removeprefix("arch=").split(",")
    (tmp_path / "script").write_text("#!/bin/sh\necho long enough for a header\n")
    assert terms_for(str(tmp_path / "script")) == ""


def test_the_verbs_are_found_wherever_the_text_is_cut():
    text = b'env A=export\n  EXPORT "a b"\r\nsh echo stage x\n["stage","c","d"]\nstop\nexports\n'
    expected = b'env A=export\n["borrow","export:a b"]\nsh echo stage x\n["borrow","stage:c,d"]\n'

    def start(_, verb, words):
        return SimpleNamespace(name=f"{verb}:{','.join(words)}", withdraw=lambda: None)

    cuts = [[text[:at], text[at:]] for at in range(len(text))]
    for pieces in (*cuts, [bytes([it]) for it in text]):
        sent = []
        commands = CtlFilter(None, sent.append, start)
        for piece in pieces:
            commands.write(piece)
        assert b"".join(sent) == expected + b"stop\nexports\n"
