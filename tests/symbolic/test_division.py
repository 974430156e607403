"""The normal form of `//` and `%`, and the rewriting of comparisons, against Python's integers."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import metatensor as mt
from metatensor.symbolic import Substitution, bounds, ceildiv, minimum, substitute
from metatensor.symbolic.facts import Facts
from metatensor.symbolic.sizes import declare, of_atom

from .formulas import PLAIN, RELATIONS, SYMBOLIC, evaluate, periodic_formulas

h, w, k = mt.dims("h w k")
SIGNED = {"n": of_atom(declare("n", -40, 40)), "m": of_atom(declare("m", -40, 0)), "k": k}


@pytest.mark.parametrize("size", [h, (h + 1) // 2, h // 4 + 3, h * w])
@pytest.mark.parametrize("window", [2, 7])
def test_every_way_of_padding_gives_one_formula(size, window):
    padded = window * ceildiv(size, window)
    assert size + (window - size % window) % window is padded
    assert size + -size % window is padded
    assert -(-size // window) * window is padded
    assert size - window * (size // window) - size % window == 0
    assert size - size % window is window * (size // window)


@pytest.mark.parametrize("window", [k, minimum(h, w)])
def test_padding_to_a_free_window_gives_a_multiple_of_it(window):
    padded = h + (window - h % window) % window
    assert (padded // window * window == padded) is True and bounds(padded)[0] >= 1


@settings(max_examples=400)
@given(
    periodic_formulas(["n", "m"]),
    periodic_formulas(["n", "m"]),
    st.sampled_from([2, 3, 7, -2, "k"]),
    st.sampled_from([1, -1, 2, "n"]),
    st.fixed_dictionaries({"n": st.integers(-40, 40), "m": st.integers(-40, 0), "k": st.integers(1, 9)}),
)
def test_sums_with_remainders_agree_with_integers(top, other, divisor, slope, values):
    pad = ("mod", ("sub", divisor, ("mod", top, divisor)), divisor)
    for part in pad, ("mod", top, divisor), ("floordiv", ("sub", other, top), divisor):
        for formula in ("add", top, ("mul", part, slope)), ("mul", ("sub", top, part), slope), ("add", other, part):
            size, expected = evaluate(formula, SIGNED, SYMBOLIC), evaluate(formula, values)
            assert substitute(size, values) == expected and bounds(size)[0] <= expected <= bounds(size)[1]


FACTORS = st.sampled_from([1, 2, 3]).flatmap(lambda by: st.tuples(st.integers(0, 3), st.just(by), st.integers(0, 1)))


@settings(max_examples=200)
@given(st.lists(FACTORS, min_size=4, max_size=4), st.sampled_from([1, 2, 4, 9, -1]), st.integers(0, 50), RELATIONS)
def test_comparisons_of_products_agree_with_integers(factors, scale, number, relation):
    a, b, c, d = [("add", ("floordiv", ("add", name, up), by), more) for name, (up, by, more) in zip("hwhw", factors)]
    comparisons = [
        (relation, ("mul", a, b), ("mul", scale, ("mul", c, d))),
        (relation, ("mul", ("mul", a, a), scale), number * scale),
        (relation, ("mul", a, b), number % 3),
        (relation, ("mul", ("min", a, b), ("min", a, b)), number),
        (relation, ("floordiv", a, "w"), 0),
    ]
    terms = [evaluate(comparison, {"h": h, "w": w}, SYMBOLIC) for comparison in comparisons]
    for sizes in [{"h": height, "w": width} for height, width in itertools.product(range(1, 10), repeat=2)]:
        assert list(map(Substitution(sizes), terms)) == [evaluate(test, sizes, PLAIN) for test in comparisons]


@given(periodic_formulas(["h"]), periodic_formulas(["h"]), st.sampled_from([2, 4, 7]))
def test_quotients_are_rounded_up_only_where_that_is_the_same(top, other, divisor):
    facts, formula = Facts(rounds_up=True), ("add", ("floordiv", top, divisor), other)
    facts.add(evaluate(("ne", ("mod", top, divisor), 0), {"h": h}, SYMBOLIC))
    rewritten = facts.simplify(evaluate(formula, {"h": h}, SYMBOLIC))
    for sizes in [{"h": height} for height in range(1, 30) if evaluate(top, {"h": height}) % divisor]:
        assert substitute(rewritten, sizes) == evaluate(formula, sizes)


def test_a_power_of_two_is_said_in_words():
    assert str(2**32 % h == 0) == "h is a power of two"
    assert str(2**32 % (h + 1) != 0) == "(h + 1) is no power of two"
    assert str(64 % h == 0) == "64 % h == 0"


@given(
    st.lists(st.tuples(st.integers(0, 5), st.sampled_from([2, 4]), st.sampled_from([2, 3])), max_size=3),
    RELATIONS,
    st.booleans(),
)
def test_quotients_that_are_multiples_are_rewritten_to_the_same_numbers(stages, relation, as_product):
    facts, sides = Facts(), [("floordiv", ("add", "h", up), by) for up, by, _ in stages]
    needs = [("eq", ("mod", side, window), 0) for side, (_, _, window) in zip(sides, stages)]
    if as_product:
        needs = [("eq", ("mul", ("floordiv", side, window), window), side) for _, (_, side, window), _ in needs]
    for need in needs:
        facts.add(evaluate(need, {"h": h}, SYMBOLIC))
    formulas = [*sides, *[(relation, ("floordiv", ("add", side, 1), 2), 3) for side in sides]]
    for sizes in [{"h": height} for height in range(1, 100) if all(evaluate(need, {"h": height}) for need in needs)]:
        for formula in formulas:
            rewritten = facts.simplify(evaluate(formula, {"h": h}, SYMBOLIC))
            assert substitute(rewritten, sizes) == evaluate(formula, sizes)
