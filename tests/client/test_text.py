import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from uemfs.client.caller import caller_command, own_caller_command
from uemfs.client.text import parse_info, parse_infos
from uemfs.model.tags import render

values = st.text(st.characters(codec="utf-8"))


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(values)
def test_info_reads_back_as_it_was(value):
    info = {"key": value, "bytes": os.fsdecode(b"\xff\\xff\x9b"), "c1": "\x9b", "flag": ""}
    assert parse_info(render(info).encode()) == info
    assert parse_infos((render(info, "a ") + render(info, "b.1 ")).encode()) == [info, info]


def test_the_caller_is_one_line_whatever_it_holds():
    odd = os.fsdecode(b"a\n\xff'")
    line = caller_command(odd, 0o27, {"A": odd})
    assert line.count(b"\n") == 1
    assert json.loads(line) == ["caller", odd, "027", f"A={odd}"]


@pytest.mark.parametrize(("place", "inside"), [("mnt", True), ("mnt/a", True), ("mnt2", False)])
def test_a_directory_in_the_mount_becomes_home(tmp_path, monkeypatch, place, inside):
    (tmp_path / place).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / place)
    monkeypatch.setenv("UEM_ROOT", f"{tmp_path}/mnt/")
    assert json.loads(own_caller_command())[1] == ("" if inside else str(tmp_path / place))


def test_a_deleted_directory_is_named_as_the_cause(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    with pytest.raises(FileNotFoundError, match="current directory no longer exists"):
        own_caller_command()
