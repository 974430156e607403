"""Pruning the cases of a peak keeps their maximum, at every size."""

from hypothesis import given, settings
from hypothesis import strategies as st

import metatensor as mt
from metatensor.analysis.memory.lifetimes import Buffer
from metatensor.analysis.memory.peaks import flattened, peak_cases, split_common
from metatensor.core.devices import CPU
from metatensor.symbolic import Substitution, maximum, minimum

A, B, C = mt.Dim("a"), mt.Dim("b", min=3, max=40), mt.Dim("c", min=0)
FACTORS = [1, 1, 9, 50, A, A, B, B, C, A + 7, B - 3, 40 - B, A // 2, C % 5, maximum(A, B), minimum(A, 9), maximum(C, 4)]
STEPS = 24
NBYTES = st.builds(lambda count, x, y: count * x * y, st.integers(1, 12), *[st.sampled_from(FACTORS)] * 2)
LINEAR = st.builds(lambda x, y, z: x * A + y * B + z, st.integers(0, 6), st.integers(0, 6), st.integers(0, 120))
LIFETIMES = st.tuples(st.integers(0, STEPS), st.sampled_from([0, 1, 1, 1, 2, 5, STEPS]))
LARGE = st.sampled_from([100, 5000, 10**9])
SIZES = st.fixed_dictionaries(
    {"a": st.integers(1, 70) | LARGE, "b": st.integers(3, 40), "c": st.integers(0, 9) | LARGE}
)


def buffers_from(rows):
    return [Buffer(nbytes, CPU, "", born, born + length, None) for nbytes, (born, length) in rows]


@settings(max_examples=250, derandomize=True, deadline=None)
@given(
    st.sampled_from([NBYTES, LINEAR]).flatmap(lambda nbytes: st.lists(st.tuples(nbytes, LIFETIMES), max_size=20)),
    st.lists(SIZES, min_size=8, max_size=8),
)
def test_the_largest_case_is_the_largest_sum_of_live_buffers(rows, points):
    buffers = buffers_from(rows)
    cases = peak_cases(buffers)
    flat, (common, rests) = flattened(cases), split_common(cases)
    for at_sizes in map(Substitution, points):
        sized = [(at_sizes(buffer.nbytes), range(buffer.born, buffer.freed)) for buffer in buffers]
        peak = max(sum(nbytes for nbytes, alive in sized if step in alive) for step in range(STEPS + 1))
        assert max(map(at_sizes, cases)) == peak
        assert max(map(at_sizes, flat)) == peak
        assert at_sizes(common) + max(map(at_sizes, rests)) == peak


def test_of_formulas_on_one_line_only_the_ends_stay():
    rows = [(layer * A + (100 - layer) * C, (layer, 1)) for layer in range(101)]
    assert set(map(str, peak_cases(buffers_from(rows)))) == {"100*a", "100*c"}


def test_a_case_that_is_largest_only_between_the_sample_sizes_stays():
    # The tangents of a parabola: each is the largest at its own point.
    rows = [(2 * point * A + 400 - point**2, (point, 1)) for point in range(1, 20)]
    cases = peak_cases(buffers_from(rows))
    assert [max(map(Substitution({"a": a}), cases)) for a in range(1, 20)] == [a * a + 400 for a in range(1, 20)]
