"""The manual's examples run, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from harness.cluster import README_OPTIONS, Cluster
from harness.waiting import eventually

TOP = Path(__file__).parent.parent
PAGES = [TOP / "README.md", *sorted(TOP.glob("docs/**/*.md"))]
AS_TYPED = {"sh": str, "python": lambda text: shlex.join([sys.executable, "-c", text])}
PAGE_TIMEOUT_S = 240
WHEREABOUTS = '"$PWD $UEM_ADDR $UEM_ROOT"'

FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def examples_of(page):
    """The line, language and text of each block that can run."""
    text = page.read_text()
    return [
        (text.count("\n", 0, block.start()) + 1, block[2], textwrap.dedent(block[3]))
        for block in FENCE.finditer(text)
        if block[2] in AS_TYPED
    ]


def prose_of(page):
    return FENCE.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def own_cluster():
    """Not the shared one, since examples drain nodes and switch policies."""
    with Cluster(options=README_OPTIONS) as cluster:
        yield cluster


@pytest.fixture
def directory(own_cluster, page):
    path = own_cluster.scratch / f"{page.parent.name}-{page.stem}"
    path.mkdir()
    (path / "examples").symlink_to(TOP / "examples")
    yield path
    for record in path.glob("*/.cluster"):  # from an example that failed before its `uem down`
        own_cluster.uem("down", "--dir", record.parent)
    own_cluster.clear()


def type_in(cluster, examples, directory, notes):
    """Give all the blocks to one shell, as a reader does, and check how each one leaves it."""
    script = [f"echo {WHEREABOUTS} > {notes}/start"]
    for line, language, text in examples:
        script += [f"exec > {notes}/{line}.output 2>&1", AS_TYPED[language](text)]
        script += [f"(exit $?); echo {WHEREABOUTS} > {notes}/{line}.end"]  # -e spares `a && b`
    needs_mount = any("UEM_ROOT" in text for _, _, text in examples)
    mount = {"UEM_ROOT": str(cluster.root)} if needs_mount else {}
    shell = cluster.spawn(
        "bash", "-ec", "\n".join(script), cwd=directory, env=mount, stdin=subprocess.DEVNULL
    )
    try:
        fate = f"the shell exited with {shell.wait(PAGE_TIMEOUT_S)}"
    except subprocess.TimeoutExpired:
        fate = "it hangs"
    for line, _, text in examples:
        output, end = notes / f"{line}.output", notes / f"{line}.end"
        printed = output.read_text(errors="replace")
        block = f"line {line}:\n{text}\n{printed[-3000:]}"
        assert end.exists(), f"{fate} at {block}"
        assert "Traceback" not in printed, block
        assert end.read_text() == (notes / "start").read_text(), f"the shell strays at {block}"


@pytest.mark.timeout(300)
@pytest.mark.parametrize("page", [*filter(examples_of, PAGES)], ids=lambda page: page.name)
def test_examples(own_cluster, page, directory, tmp_path):
    type_in(own_cluster, examples_of(page), directory, tmp_path)
    with own_cluster.connect() as api:  # they would be in the way of the reader's next page
        eventually(lambda: api.jobs("state=new,queued,running,stopped"), lambda jobs: not jobs)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("false; true", "exited with 1 at line 2"),
        ("false && true", "exited with 1 at line 2"),
        ('exit "$status"', "exited with 0 at line 2"),
        ("cd /", "strays at line 2"),
        ("UEM_ADDR=elsewhere", "strays at line 2"),
    ],
)
def test_a_block_that_would_trip_a_reader_is_caught(own_cluster, tmp_path, text, complaint):
    with pytest.raises(AssertionError, match=complaint):
        type_in(own_cluster, [(1, "sh", "status=0"), (2, "sh", text)], tmp_path, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_table_has_a_row_twice(page):
    for table in re.findall(r"(?:^\|.*\n)+", prose_of(page), re.MULTILINE):
        names = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
        assert sorted(names) == sorted(set(names))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"`[^`\n]*`", "", prose_of(page))
    for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_readme_leads_to_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if os.path.relpath(page, TOP) not in readme] == []
