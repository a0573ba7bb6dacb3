"""The parsers of terms and ctl lines."""

import errno
import shlex
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.parser_fuzz import fuzz_commands, fuzz_terms
from uemfs.model.commands import parse_line
from uemfs.model.query import MAX_TERMS, parse

WORDS = st.lists(st.text(st.characters(exclude_characters="\0\n\r", codec="utf-8")), max_size=5)


@pytest.mark.parametrize("fuzz", [fuzz_terms, fuzz_commands])
def test_any_input_is_accepted_or_refused_with_a_sentence(fuzz):
    outcomes = fuzz(10_000, seed=1)
    assert min(outcomes["accepted"], outcomes["refused"]) > 1000


@settings(derandomize=True, deadline=None)
@given(WORDS)
def test_quoted_words_come_back(words):
    assert parse_line(shlex.join(["exec", *words]).encode()).words == words


@pytest.mark.parametrize("text", [r"a\ b 'c'd", r'"a\"b" "\n" "\$"', r"'' \'", "a\t\tb#c", r"'\'"])
def test_words_are_split_as_the_shell_splits_them(text):
    printed = subprocess.run(["sh", "-c", rf"printf '%s\0' {text}"], capture_output=True).stdout
    assert parse_line(f"exec {text}".encode()).arguments == tuple(printed.split(b"\0")[:-1])


@pytest.mark.parametrize(
    ("text", "seconds"),
    {"90s": 90, "10M": 600, "1h30m": 5400, "1:30:00": 5400, "2 Hours 5min": 7500}.items(),
)
def test_durations(text, seconds):
    assert parse((f"time={text}",)).time_s == seconds


def test_sizes_compare_by_value():
    sizes = {parse((f"mem={it}",)).amounts["mem"] for it in ("4G", "4g", "4GB", "4GiB", "4096M")}
    assert sizes == {4 << 30}


def test_a_pattern_that_would_backtrack_for_ever_is_answered():
    (term,) = parse(("name~(a+)+$",)).filters
    assert not term.holds({"name": "a" * 4000 + "!"})


def test_too_many_terms_are_refused():
    with pytest.raises(OSError, match="may have 64 terms") as refusal:
        parse(("x",) * (MAX_TERMS + 1))
    assert refusal.value.errno == errno.E2BIG
