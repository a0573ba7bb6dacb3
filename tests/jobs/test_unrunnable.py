"""A program that cannot run is told why, however it was started."""

import re
from pathlib import Path

import pytest

from uemfs.cli.admin import foreground

_TRUE = Path("/bin/true").read_bytes()
FILES = {
    "crlf": (b"#!/bin/sh\r\necho hello\r\n", "CRLF line ends"),
    "env": (b"#!/usr/bin/env bash\r\necho hello\r\n", "CRLF line ends"),
    "option": (b"#!/bin/sh -e\r\necho hello\r\n", "CRLF line ends"),
    "bare": (b"true\r\n", "CRLF line ends"),
    "cr": (b"#!/bin/sh\recho hello\r", "CR alone"),
    "bom": (b"\xef\xbb\xbf#!/usr/bin/env python3\nprint(1)\n", "byte-order mark"),
    "utf16": ("#!/bin/sh\n".encode("utf-16"), "UTF-16"),
    "missing": (
        b"#! /no/such/shell -x\n",
        "interpreter that it names is missing: '/no/such/shell'",
    ),
    "plain": (b"#!/etc/passwd\n", "interpreter that it names is not executable: '/etc/passwd'"),
    "loader": (_TRUE.replace(b"/ld-", b"/no-", 1), "loader that it names is missing: '/lib.*/no-"),
}


@pytest.fixture
def here(tmp_path):
    files = {name: content for name, (content, _) in FILES.items()}
    for name, content in (files | {"unled": b'[[ $1 ]] && echo "$0 $1"\n'}).items():
        (tmp_path / name).write_bytes(content)
        (tmp_path / name).chmod(0o755)
    return tmp_path


@pytest.mark.parametrize("form", ["exec ./{}", "sh X=1 ./{} > /dev/null"])
def test_a_jobs_reason_names_the_cause(cluster, here, form):
    for name, (_, cause) in FILES.items():
        job = cluster.start(f"dir {here}", form.format(name), directory="queue")
        assert cluster.wait(job) in (2, 126, 127)
        assert re.search(f"'./{name}': .*{cause}", cluster.info(f"proc/{job}")["reason"])


@pytest.mark.parametrize("limits", ["", "cpu=100"])
def test_so_does_a_tasks(cluster, here, limits):
    lines = "".join(f"./{name}\ncd . && ./{name} | cat; exec ./{name}\n" for name in FILES)
    said = cluster.uem("map", input=lines, cwd=here, env={"UEM_ULIMIT": limits}, status=None).stderr
    for name, (_, cause) in FILES.items():
        assert len(re.findall(f"^uemfs: cannot run './{name}': .*{cause}", said, re.MULTILINE)) == 2


def test_and_uem_ups_command(cluster, here):
    each = f"import sys, {foreground.__name__} as it\nfor x in sys.argv[1:]: it.run([x], {{}})"
    names = [f"./{name}" for name in (*FILES, "")]
    said = cluster.sh(f"cd {here}; python -c '{each}' {' '.join(names)}")
    for name, (_, cause) in (FILES | {"": (b"", "it is a directory")}).items():
        assert re.search(f"uem up: cannot run './{name}': .*{cause}", said)


def test_and_a_stage_and_a_script_that_a_shell_is_given(cluster, here):
    assert "CRLF" in cluster.uem("push", "-c", "true |<[1] ./env", cwd=here, status=127).stderr
    assert "CRLF" in cluster.uem("run", "bash", "bare", cwd=here, status=127).stderr


def test_a_failure_of_its_own_is_not_blamed_on_a_file_that_it_names(cluster, here):
    assert cluster.uem("run", "grep", "absent", "./crlf", cwd=here, status=1).stderr == ""


@pytest.mark.parametrize("limits", ["", "cpu=100"])
def test_a_script_with_no_first_line_for_it_is_run_by_the_shell(cluster, here, limits):
    options = {"cwd": here, "env": {"UEM_ULIMIT": limits}}
    assert cluster.uem("run", "./unled", "x", **options).stdout == "./unled x\n"
    assert cluster.uem("map", "./unled", input="x\n", **options).stdout == "./unled x\n"
