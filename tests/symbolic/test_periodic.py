"""Deciding conditions by their periods, against trying the sizes with Python's integers."""

import math
import operator
from functools import reduce

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import metatensor as mt
from metatensor.symbolic import Cond, Substitution, all_of, maximum, negate
from metatensor.symbolic.arrays import ArraySubstitution
from metatensor.symbolic.grid import search_grid
from metatensor.symbolic.periodic import cycle_of
from metatensor.symbolic.plain_forms import plain_form
from metatensor.symbolic.sizes import admits, declare, of_atom
from metatensor.symbolic.space import SizeSpace
from metatensor.symbolic.witness import NoWitness

from .formulas import CONDITIONS, GRID, RELATIONS, SYMBOLIC, SYMBOLS, evaluate, joined, periodic_formulas, solutions
from .formulas import term_of as small_term_of

h, w = mt.dims("h w")
DECLARED = st.builds(
    declare,
    st.just("n"),
    st.sampled_from([-20, 0, 1, 5]),
    st.sampled_from([math.inf, 23]),
    st.sampled_from([1, 1, 2, 3]),
)


def comparisons(name):
    return st.tuples(RELATIONS, periodic_formulas([name]), periodic_formulas([name]))


def values_of(declared):
    return [n for n in [*range(-20, 100), *range(10**6, 10**6 + 30)] if admits(declared, n)]


@settings(max_examples=300)
@given(comparisons("n"), DECLARED)
def test_a_comparison_on_one_size_keeps_its_meaning_and_repeats(comparison, declared):
    term = evaluate(comparison, {"n": of_atom(declared)}, SYMBOLIC)
    assert negate(negate(term)) is term
    cycle = cycle_of(term) if isinstance(term, Cond) else None
    for n in values_of(declared):
        assert Substitution({"n": n})(term) is evaluate(comparison, {"n": n})
        if cycle is not None and n >= cycle.start:
            assert Substitution({"n": n + cycle.period})(term) is evaluate(comparison, {"n": n})


@settings(max_examples=200)
@given(joined(comparisons("n")), DECLARED)
def test_the_plain_form_of_a_condition_holds_at_the_same_sizes(condition, declared):
    term = evaluate(condition, {"n": of_atom(declared)}, SYMBOLIC)
    plain = plain_form(term, SizeSpace({"n": declared}, {"n": values_of(declared)[0]}))
    for n in values_of(declared):
        assert Substitution({"n": n})(plain) is evaluate(condition, {"n": n})


@settings(max_examples=150)
@given(st.lists(joined(comparisons("h") | comparisons("w")), min_size=1, max_size=3))
def test_conditions_that_join_comparisons_on_single_sizes_are_decided(conditions):
    terms = [evaluate(condition, {"h": h, "w": w}, SYMBOLIC) for condition in conditions]
    found = search_grid(terms, {"h": h.symbol, "w": w.symbol}, {"h": 2, "w": 3})
    if found is NoWitness.IMPOSSIBLE:
        some = [*range(1, 16), 29, 31, 100, 1001]
        assert not any(all(evaluate(test, {"h": x, "w": y}) for test in conditions) for x in some for y in some)
    else:
        assert all(evaluate(condition, found) for condition in conditions)


@settings(max_examples=200)
@given(st.lists(CONDITIONS, min_size=1, max_size=3), st.sampled_from(GRID), st.sampled_from(["", "a", "ab"]))
def test_sizes_with_few_values_are_decided_whatever_joins_them(conditions, start, fixed):
    expected = [sizes for sizes in solutions(conditions) if all(sizes[name] == start[name] for name in fixed)]
    movable = {name: symbol for name, symbol in SYMBOLS.items() if name not in fixed}
    assert search_grid(list(map(small_term_of, conditions)), movable, start) in (expected or [NoWitness.IMPOSSIBLE])


def products():
    return st.tuples(periodic_formulas(["h"]), periodic_formulas(["w"]))


@settings(max_examples=100)
@given(RELATIONS, products(), products(), st.integers(-2000, 2000), joined(comparisons("h") | comparisons("w")))
def test_products_of_sizes_are_not_called_impossible_where_they_hold(relation, left, right, offset, other):
    def sides(sizes, *arithmetic):
        (a, b), (c, d) = ([evaluate(factor, sizes, *arithmetic) for factor in pair] for pair in (left, right))
        return getattr(operator, relation)(a * b + offset * 50, c * d), evaluate(other, sizes, *arithmetic)

    found = search_grid(sides({"h": h, "w": w}, SYMBOLIC), {"h": h.symbol, "w": w.symbol}, {"h": 2, "w": 3})
    if found is NoWitness.IMPOSSIBLE:
        some = [*range(1, 8), 29, 1001, 10**4, *range(10**6, 10**6 + 7)]
        assert not any(all(sides({"h": x, "w": y})) for x in some for y in some)


def test_windows_that_need_no_padding_are_proved_to_cover_their_image():
    rows, columns = h // 4, w // 4
    windows = ((rows + 6) // 7) * ((columns + 6) // 7)
    symbols, start = {"h": h.symbol, "w": w.symbol}, {"h": 2, "w": 3}
    assert search_grid([rows % 7 == 0, columns % 7 == 0, 49 * windows != rows * columns], symbols, start) is (
        NoWitness.IMPOSSIBLE
    )
    assert search_grid([h * w * w >= 10**13 + h], symbols, start) is not NoWitness.IMPOSSIBLE


def test_sizes_that_lie_beyond_the_grid_are_not_called_impossible():
    assert search_grid(
        [h * w + h == 1009 * 1013, h >= 2, w >= 2], {"h": h.symbol, "w": w.symbol}, {"h": 2, "w": 3}
    ) is (NoWitness.UNKNOWN)


@pytest.mark.parametrize(
    ("condition", "text"),
    [
        (h - h // 2 == (h + 1) // 2, "True"),
        (h // 3 + (h + 1) // 3 + (h + 2) // 3 == h, "True"),
        (-h % 7 > 0, "h % 7 != 0"),
        (h // 2 + h // 4 >= 5, "h >= 8"),
        (all_of([h // 2 == 2 * (h // 4), h % 2 == 0, h // 8 >= 4]), "h % 4 == 0 and h >= 32"),
        (((h % 2 == 0) & (w >= 9)) | ((h % 2 == 1) & (w // 3 >= 3)), "w >= 9"),
    ],
)
def test_conditions_come_out_as_ranges_and_remainders(condition, text):
    assert str(plain_form(condition, SizeSpace({"h": h.symbol, "w": w.symbol}, {"h": 2, "w": 3}))) == text


@given(st.sampled_from([0.1, 0.7, 1 / 3, 2.5, -1.5]), st.sampled_from([math.floor, math.ceil, math.trunc, round]))
def test_arrays_round_floats_as_python_does(factor, rounding):
    def formula(height, width):
        return rounding(height * factor + height / width) + rounding(abs(width * factor - 2))

    heights, widths = np.ix_(np.arange(1, 60), np.arange(1, 12))
    found = ArraySubstitution({"h": heights, "w": widths})(formula(h, w))
    assert found.tolist() == [[formula(height, width) for width in range(1, 12)] for height in range(1, 60)]


@pytest.mark.parametrize("term", [h**4, w // (h - 2), (h - 3) ** 0.3])
def test_arrays_refuse_what_they_may_get_wrong(term):
    with pytest.raises(ArithmeticError):
        ArraySubstitution({"h": np.array([2, 2**20]), "w": np.array([1, 2])})(term)


@pytest.mark.parametrize("side", [lambda n: n, lambda n: n // 4, lambda n: (n + 1) // 2])
@pytest.mark.parametrize("divides", [lambda area: area == 360, lambda area: 360 % area == 0])
@pytest.mark.parametrize("gap", [1, 2, 4, 9, 359, 360])
def test_the_factors_of_a_number_are_all_tried(side, divides, gap):
    def tests(x, y):
        return [x >= 4, y >= 4, divides(side(x) * side(y)), side(x) - side(y) == gap]

    works = reduce(operator.and_, tests(np.arange(4, 1450)[:, None], np.arange(4, 100))).any()
    found = search_grid(tests(h, w), {"h": h.symbol, "w": w.symbol}, {"h": 2, "w": 3})
    assert all(tests(found["h"], found["w"])) if works else found is NoWitness.IMPOSSIBLE


def test_comparisons_of_floats_that_a_multiple_makes_equal_are_one():
    def is_large(rows):
        return rows * w * (w / rows + 0.1) > 2.0**31

    space = SizeSpace({"h": h.symbol, "w": w.symbol}, {"h": 4, "w": 3})
    assert space.is_impossible(h % 4 == 0, is_large((h + 3) // 4), negate(is_large(maximum(h // 4, 1))))


def test_a_multiple_that_makes_a_divisor_zero_is_no_crash():
    space = SizeSpace({"h": h.symbol}, {"h": 4})
    assert not isinstance(space.find((h - 1) // 2 == 0, (4 * h - 4) % ((h - 1) // 2) == 0), dict)
