"""Floats that are computed from sizes, against Python's own at all sizes."""

import math

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from metatensor.symbolic import Real, Substitution, Term, bounds, reals
from metatensor.symbolic.solver import solve

from .formulas import DIMS, GRID, NAMES, PLAIN, RELATIONS, SYMBOLIC, SYMBOLS, evaluate

CONSTANTS = st.sampled_from([0.5, 0.25, 1.5, 2.0, 0.1, 0.7, 1 / 3, -0.5, -0.3, 1, 3, -2])
SIZES = NAMES | st.tuples(st.just("sub"), NAMES, NAMES | st.integers(1, 5))
# No divisor is ever 0, and no root is of a negative number.
FLOATS = st.recursive(
    st.tuples(st.just("truediv"), SIZES, st.sampled_from(["a", "c", 2, 3, 10, 0.5, 0.1, -2]))
    | st.tuples(st.just("mul"), SIZES, CONSTANTS)
    | st.tuples(st.just("pow"), NAMES, st.just(0.5)),
    lambda inner: (
        st.tuples(st.sampled_from(["add", "sub", "mul"]), inner, inner | SIZES | CONSTANTS)
        | st.tuples(st.sampled_from(["neg", "abs"]), inner)
    ),
    max_leaves=2,
)
ROUNDINGS = {"floor": math.floor, "ceil": math.ceil, "trunc": math.trunc, "round": round}
ROUNDED = st.tuples(st.sampled_from(list(ROUNDINGS)), FLOATS)
SYMBOLIC_ROUNDINGS = {kind: lambda value, kind=kind: reals.rounded(kind, value) for kind in ROUNDINGS}


def plain(formula, sizes):
    return evaluate(formula, sizes, OF_NUMBERS)


def symbolic(formula):
    return evaluate(formula, DIMS, OF_TERMS)


OF_NUMBERS, OF_TERMS = PLAIN | ROUNDINGS, SYMBOLIC | SYMBOLIC_ROUNDINGS


@settings(max_examples=200)
@given(FLOATS | ROUNDED | st.tuples(RELATIONS, FLOATS, FLOATS | CONSTANTS | SIZES))
def test_values_roundings_and_comparisons_are_pythons(formula):
    term = symbolic(formula)
    expected = [plain(formula, sizes) for sizes in GRID]
    assert [Substitution(sizes)(term) for sizes in GRID] == expected
    if formula[0] in ROUNDINGS:
        assert bounds(term)[0] <= min(expected) and max(expected) <= bounds(term)[1]
    if isinstance(term, Real) and term.is_nonnegative():
        assert min(expected) >= 0


@settings(max_examples=100)
@given(ROUNDED, st.sampled_from(GRID))
def test_the_solver_never_rules_out_a_rounding_that_occurs(formula, sizes):
    term = symbolic(formula)
    assume(isinstance(term, Term))
    pins = [DIMS[name] == size for name, size in sizes.items()]
    assert solve([term == plain(formula, sizes), *pins], SYMBOLS, GRID[0], 60) == sizes
