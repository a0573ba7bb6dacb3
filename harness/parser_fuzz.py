"""Seeded fuzzers for the two languages that users type: terms and ctl lines."""

import errno
import random
from collections import Counter

from uemfs.model.commands import parse_line
from uemfs.model.query import parse
from uemfs.verbs.tables import TABLES, find_verb

VERBS = [name for table in TABLES.values() for name in table]
TERM_PARTS = (
    *("os", "cpus", "mem", "gpus", "num", "time", "in", "after", "queue", "spot", "policy", "user"),
    *("prefer:", "=", "=", "=", "!=", "~", "..", ",", ":", "%2F", "-", ".", " ", "<", "all"),
    *("0", "1", "12", "0.5", "4G", "1e9", "9" * 30, "90s", "1:30:00", "nan", "inf", "a.1", "x86"),
    *("(", ")", "[", "]", "(a+)+$", "{1000}", "\\", "*", "é", "ß", "İ", "\u0663", "\0", "\udcff"),
)
LINE_PARTS = (
    *(verb.encode() for verb in VERBS),
    *(b" ", b" ", b" ", b"\t", b"\r", b"'", b'"', b"\\", b"#", b"$x", b"a=b", b"word", b"\x0b"),
    *(b"[", b"]", b",", b'"exec"', b'"\\ud800"', b'"\\u0000"', b"{", b"1", b"null", b"[" * 2000),
    *(b"\0", b"\xff", b"\xef\xbb\xbf", "é".encode()),
)
INFO = {"os": "linux", "cpus": "4", "user": "ann", "nets": "ib,eth", "flag": "", "x": "a" * 200}


def fuzz_terms(inputs, seed):
    def use(terms):
        query = parse(terms)
        assert query.num >= 1 and query.amounts["cpus"] >= 1
        for term in (*query.searches, *query.preferred):
            assert term.holds(INFO) in (True, False)

    def term(chance):
        return "".join(chance.choices(TERM_PARTS, k=chance.randint(1, 5)))

    return _fuzz(lambda it: tuple(term(it) for _ in range(it.randint(1, 2))), use, inputs, seed)


def fuzz_commands(inputs, seed):
    def use(line):
        if command := parse_line(line):
            assert not any(b"\0" in word for word in command.arguments)
            find_verb(command, *TABLES)

    def line(chance):
        lead = chance.choice((b"", b"[", chance.choice(VERBS).encode() + b" "))
        return lead + b"".join(chance.choices(LINE_PARTS, k=chance.randint(0, 8)))

    return _fuzz(line, use, inputs, seed)


def _fuzz(make, use, inputs, seed):
    """Count what was accepted, and what was refused with a sentence. Anything else raises."""
    chance, outcomes = random.Random(seed), Counter()
    for number in range(inputs):
        given = make(chance)
        try:
            use(given)
            outcomes["accepted"] += 1
        except Exception as error:
            if not (isinstance(error, OSError) and error.errno == errno.EINVAL and error.strerror):
                error.add_note(f"input {number} of seed {seed}: {given!r}")
                raise
            outcomes["refused"] += 1
    return outcomes
