"""Random formulas and conditions over sizes with so few values that all can be tried."""

import itertools
import operator

from hypothesis import strategies as st

import metatensor as mt
from metatensor.symbolic import all_of, any_of, maximum, minimum, negate

DIMS = {"a": mt.Dim("a", max=7), "b": mt.Dim("b", min=0, max=6), "c": mt.Dim("c", max=12, multiple_of=2)}
SYMBOLS = {name: dim.symbol for name, dim in DIMS.items()}
GRID = [dict(zip(DIMS, sizes)) for sizes in itertools.product(range(1, 8), range(7), range(2, 13, 2))]
RELATIONS = st.sampled_from(["eq", "ne", "lt", "le", "gt", "ge"])
NAMES = st.sampled_from(list(DIMS))
# No divisor is ever 0.
DIVISORS = st.sampled_from(["a", "c", 2, 3, 4, -2, -3])
FORMULAS = st.recursive(
    NAMES | st.integers(-4, 9),
    lambda inner: (
        st.tuples(st.sampled_from(["add", "sub", "mul", "min", "max"]), inner, inner)
        | st.tuples(st.sampled_from(["floordiv", "mod"]), inner, DIVISORS)
    ),
    max_leaves=4,
)
# Those that models make most, and from which facts are drawn.
LIMITS = st.tuples(
    RELATIONS,
    NAMES | st.tuples(st.sampled_from(["add", "sub", "floordiv", "mod"]), NAMES, DIVISORS),
    NAMES | st.integers(0, 6),
)
COMPARISONS = LIMITS | st.tuples(RELATIONS, FORMULAS, FORMULAS)
CONDITIONS = COMPARISONS | st.tuples(st.sampled_from(["and", "or"]), COMPARISONS, COMPARISONS)

PLAIN = vars(operator) | {"min": min, "max": max, "and": operator.and_, "or": operator.or_}
SYMBOLIC = vars(operator) | {
    "not_": negate,
    "min": minimum,
    "max": maximum,
    "and": lambda *parts: all_of(parts),
    "or": lambda *parts: any_of(parts),
}


def evaluate(formula, sizes, operations=PLAIN):
    if not isinstance(formula, tuple):
        return sizes.get(formula, formula)
    return operations[formula[0]](*[evaluate(part, sizes, operations) for part in formula[1:]])


def term_of(formula):
    return evaluate(formula, DIMS, SYMBOLIC)


def solutions(conditions):
    return [sizes for sizes in GRID if all(evaluate(condition, sizes) for condition in conditions)]


def periodic_formulas(names):
    """Formulas that add, take extremes, and multiply and divide by constants."""
    return st.recursive(
        st.sampled_from(names) | st.integers(-9, 30),
        lambda inner: (
            st.tuples(st.sampled_from(["add", "sub", "min", "max"]), inner, inner)
            | st.tuples(st.sampled_from(["floordiv", "mod", "mul"]), inner, st.sampled_from([2, 3, 4, 7, -2, -3]))
        ),
        max_leaves=5,
    )


def joined(comparisons):
    return st.recursive(
        comparisons, lambda inner: st.tuples(st.sampled_from(["and", "or"]), inner, inner), max_leaves=4
    )
