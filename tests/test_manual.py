"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.cluster import README_NODES, TIMEOUT_S, Cluster

TOP = Path(__file__).parent.parent
PAGES = [TOP / "README.md", *sorted(TOP.glob("docs/**/*.md"))]
RUNNERS = {"sh": ["bash", "-ec"], "python": [sys.executable, "-c"]}

FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def examples_of(page):
    """The line, language and text of each block that can run."""
    text = page.read_text()
    return [
        (text.count("\n", 0, block.start()) + 1, block[2], textwrap.dedent(block[3]))
        for block in FENCE.finditer(text)
        if block[2] in RUNNERS
    ]


def prose_of(page):
    return FENCE.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def own_cluster():
    """Not the shared one, since examples drain nodes and switch policies."""
    with Cluster(*README_NODES) as cluster:
        yield cluster


@pytest.fixture
def directory(own_cluster, page):
    path = own_cluster.scratch / page.stem
    path.mkdir()
    (path / "examples").symlink_to(TOP / "examples")
    yield path
    for record in path.glob("*/.cluster"):  # from an example that failed before its `uem down`
        own_cluster.uem("down", "--dir", record.parent)
    own_cluster.clear()


@pytest.mark.timeout(300)
@pytest.mark.parametrize("page", [*filter(examples_of, PAGES)], ids=lambda page: page.name)
def test_examples(own_cluster, page, directory, tmp_path):
    for line, language, text in examples_of(page):
        mount = {"UEM_ROOT": str(own_cluster.root)} if "UEM_ROOT" in text else {}
        with open(tmp_path / "output", "w+", errors="replace") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            child = own_cluster.spawn(*RUNNERS[language], text, cwd=directory, env=mount, **streams)
            try:
                status = child.wait(TIMEOUT_S)
            except subprocess.TimeoutExpired:
                status = "none yet"
            output.seek(0)
            printed = output.read()
        complaint = f"{page.name}:{line}: exit status {status}\n{text}\n{printed[-3000:]}"
        assert status == 0 and "Traceback" not in printed, complaint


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
