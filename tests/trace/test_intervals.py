from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from uemfs.trace.intervals import area, packed, smoothed, summed

SPANS = st.lists(
    st.builds(
        lambda begin, length, width: (begin, begin + length, width),
        *(st.integers(0, 20), st.integers(1, 10), st.integers(1, 5)),
    ),
    max_size=15,
)
quick = settings(derandomize=True, deadline=None, database=None)


@quick
@given(SPANS)
def test_a_sum_has_the_level_of_the_spans_at_each_step(spans):
    steps = summed(spans)
    for moment, level in steps:
        assert level == sum(width for begin, end, width in spans if begin <= moment < end)
    assert area(steps) == sum((end - begin) * width for begin, end, width in spans)


@quick
@given(SPANS)
def test_lanes_are_never_shared_and_never_more_than_the_peak(spans):
    peak = int(max((level for _, level in summed(spans)), default=0))
    lanes = [
        {lane for first, count in ranges for lane in range(first, first + count)}
        for ranges in packed(spans, peak)
    ]
    assert [len(it) for it in lanes] == [width for _, _, width in spans]
    assert all(max(it) < peak for it in lanes)
    for (a, own), (b, other) in combinations(zip(spans, lanes, strict=True), 2):
        assert a[1] <= b[0] or b[1] <= a[0] or not own & other


def test_a_lone_sliver_goes_and_a_burst_of_them_shows_as_its_mean():
    steps = [(0, 1), (10, 9), (11, 2), (20, 0), (21, 8), (22, 0), (23, 8), (24, 0)]
    assert smoothed(steps, 4) == [(0, 1), (11, 2), (20, 4), (24, 0)]
