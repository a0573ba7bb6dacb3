import pytest

from uemfs.model.indexes import parse_indexes


@pytest.mark.parametrize(
    ("text", "usual", "indexes"),
    [
        ("0-3", "0-3", [0, 1, 2, 3]),
        ("1-8:3%2", "1-7:3%2", [1, 4, 7]),
        ("9,1-2,5", "1-2,5,9", [1, 2, 5, 9]),
        (" 3\r\n4\r\n007\r\n", "3-4,7", [3, 4, 7]),
        ("[0-4:2, 1] % 5", "0-2,4%5", [0, 1, 2, 4]),
    ],
)
def test_indexes(text, usual, indexes):
    parsed = parse_indexes(text)
    assert str(parsed) == usual == str(parse_indexes(usual))
    assert [parsed.at(it) for it in range(len(parsed))] == indexes
    positions = [indexes.index(it) if it in indexes else None for it in range(12)]
    assert list(map(parsed.position_of, range(12))) == positions


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("5-1", "the range 5-1 is empty"),
        ("0-9:0", "the step in 0-9:0"),
        ("0-9%0", "the throttle '%0'"),
        ("0-9%", "the throttle '%'"),
        ("1,-3", "'-3' is not an index"),
        ("1..5", "'1..5' is not an index"),
        ("%4", "there are no indexes"),
        ("1-5,3", "the index 3 is given twice"),
        ("0-99999,7", "7 overlaps 0-99999"),
        ("0-1000000", "1000001 elements"),
        ("4000000000", "the index 4000000000 is above"),
    ],
)
def test_bad_ones_are_refused_by_name(text, words):
    with pytest.raises(ValueError, match=words):
        parse_indexes(text)
