"""Ranges of versions, beside those of numbers."""

import pytest

from uemfs.model.terms import parse_term

TAGS = "9.2", "12", "12.1", "12.2", "12.10", "12.10.1", "v13.0-rc1", "none", "8.0,12.9"


@pytest.mark.parametrize(
    ("term", "matches"),
    [
        ("cuda=v12.2..", "12.2 12.10 12.10.1 v13.0-rc1 8.0,12.9"),
        ("cuda=12.2.0..12.9", "12.2 8.0,12.9"),
        ("cuda=v12.10..V12.10", "12.10 12.10.1"),
        ("cuda=v12.0..v12.1", "12 12.1"),
        ("cuda!=..v12", "v13.0-rc1 none"),
        ("cuda=12.2..", "12.2 8.0,12.9"),
        ("cuda=12.1", "12.1 12.10"),
    ],
)
def test_a_range_of_versions_compares_their_parts(term, matches):
    assert [it for it in TAGS if parse_term(term).holds({"cuda": it})] == matches.split()


@pytest.mark.parametrize(
    ("term", "cause"),
    [("a=v12.10..v12.9", "is empty"), ("a=v..", "two numbers"), ("a=v1..4G", "two numbers")],
)
def test_a_bad_range_of_versions_is_refused(term, cause):
    with pytest.raises(ValueError, match=cause):
        parse_term(term)
