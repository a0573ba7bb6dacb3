"""The manual and the help say of verbs and terms what their tables say."""

import re
from pathlib import Path

import pytest

from uemfs.model.query import parse
from uemfs.model.tags import JOB_KEYS, NODE_KEYS
from uemfs.model.term_table import TERMS, term_for
from uemfs.verbs.tables import TABLES
from uemfs.verbs.verb import When, Who

DOCS = Path(__file__).parent.parent / "docs"
JOBS, JOB_VERBS = "reference/jobs.md", TABLES["job"]
SAMPLES = {"N": "2", "SIZE": "1G", "DURATION": "10m", "ID": "root.1", "NAME": "x", "NODE": "x"}
SAMPLES["TIME"] = "+1h"


def section(page, start, end="\n#"):
    return (DOCS / page).read_text().partition(start)[2].partition(end)[0]


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def first_column(text):
    return [it for cell in re.findall(r"^\| (`.*?) \|", text, re.MULTILINE) for it in quoted(cell)]


def names(usages):
    return {it.split()[0] for it in usages}


def job_verbs(test):
    return {name for name, verb in JOB_VERBS.items() if test(verb)}


@pytest.mark.parametrize(
    ("page", "start", "kinds"),
    [
        (JOBS, "## Commands", ["job"]),
        ("admin/operations.md", "## Commands for servers", ["server", "node"]),
        ("guide/queue.md", "| command |", ["policy"]),
    ],
)
def test_the_manual_lists_each_verb_with_its_arguments(page, start, kinds):
    verbs = {name: verb for kind in kinds for name, verb in TABLES[kind].items()}
    listed = first_column(section(page, start))
    assert names(listed) == verbs.keys() - {"borrow"}  # which only clients write
    for name, *words in map(str.split, listed):
        written = {it.strip("[]…") for it in words}
        assert written <= set(re.split(r"[ |\[\].]", verbs[name].usage)), name
        assert len(words) >= len(re.sub(r"\[.*?]", "", verbs[name].usage).split()), name


def test_the_manual_says_which_verbs_come_before_the_command():
    early = names(first_column(section(JOBS, "These must come before the start")))
    check_for_themselves = {"caller", "pty", "export", "stage"}
    by_table = job_verbs(lambda it: it.when is When.BEFORE_COMMAND)
    assert (early - check_for_themselves) | {"exec", "sh", "boot", "batch"} == by_table


def test_the_manual_says_which_verbs_a_member_takes():
    assert set(quoted(section(JOBS, "Its `ctl` takes", "|"))) == job_verbs(lambda it: it.member)


def test_the_manual_says_who_may_use_each_verb():
    by_admins = section("admin/users.md", "| read a job's output | | yes | yes |\n", "\n")
    assert set(quoted(by_admins)) == job_verbs(lambda it: it.who is Who.OWNER_OR_ADMIN)
    assert job_verbs(lambda it: it.who in (Who.ANYONE, Who.ADMIN)) == set()
    others = [it for kind, table in TABLES.items() if kind != "job" for it in table.items()]
    assert {name for name, verb in others if verb.who is not Who.ADMIN} == {"view", "unview"}


def test_the_manual_lists_each_term():
    listed = first_column(section("reference/terms.md", "| term | asks for |"))
    examples = {"licence", "prefer:os"}
    assert {it.partition("=")[0] for it in listed} - examples == TERMS.keys() - {"name"}


@pytest.mark.parametrize("name", TERMS)
def test_a_row_is_all_that_a_term_needs(name):
    term = TERMS[name]
    query = parse((f"{name}={SAMPLES[term.value]}" if term.value else name,))
    assert (name in query.requests) == bool(term.parse)
    assert (name in JOB_KEYS & NODE_KEYS) == term.reserved
    assert all(term_for(word) == f"{name}=" for word in term.habits.split())


def test_the_examples_in_the_help_use_real_terms_and_verbs():
    text = "".join(it.read_text() for it in (DOCS.parent / "uemfs/cli").rglob("*.py"))
    paths = re.findall(r"(?:--on|such as) ([a-z]+=[\w=/]+)", text)
    verbs = re.findall(r"uem write proc/\S+/ctl (\w+)", text)
    assert paths and verbs and set(verbs) <= JOB_VERBS.keys()
    tests = [term for path in paths for term in parse(tuple(path.split("/"))).filters]
    assert {term.key for term in tests} <= {"os", "user", "name"}  # the rest are in the table
