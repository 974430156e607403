"""The search for witnesses, and z3 behind it, against trying all sizes."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import metatensor as mt
from metatensor.symbolic import substitute
from metatensor.symbolic.solver import solve
from metatensor.symbolic.witness import Budget, NoWitness, find_witness, valid_values, witness_near

from .formulas import CONDITIONS, DIMS, GRID, SYMBOLS, solutions, term_of


def by_z3(terms, start, fixed):
    return solve(terms, {name: symbol for name, symbol in SYMBOLS.items() if name not in fixed}, start, 60)


def by_search_first(terms, start, fixed):
    return find_witness(terms, SYMBOLS, start, fixed, 60)


@pytest.mark.parametrize("search", [by_z3, by_search_first])
@settings(max_examples=150)
@given(st.lists(CONDITIONS, min_size=1, max_size=3), st.sampled_from(GRID), st.sampled_from(["", "a", "c", "ab"]))
def test_a_witness_is_found_exactly_if_there_is_one(search, conditions, start, fixed):
    expected = [sizes for sizes in solutions(conditions) if all(sizes[name] == start[name] for name in fixed)]
    found = search(list(map(term_of, conditions)), start, list(fixed))
    assert found in (expected or [NoWitness.IMPOSSIBLE])


@given(CONDITIONS, st.sampled_from(GRID))
def test_valid_values_are_those_that_work(condition, others):
    found = valid_values([term_of(condition)], [SYMBOLS["a"], SYMBOLS["c"]], others, range(-2, 20))
    squares = [sizes for sizes in solutions([condition]) if sizes["a"] == sizes["c"] and sizes["b"] == others["b"]]
    assert list(found) == [sizes["a"] for sizes in squares]


@pytest.mark.parametrize(("goal", "reached"), [(-5, 2), (3, 4), (8, 8), (1000, 12)])
def test_a_goal_moves_into_the_declared_range_and_other_sizes_follow(goal, reached):
    condition = 2 * DIMS["b"] == DIMS["c"]
    found = witness_near([condition], SYMBOLS, GRID[0] | {"a": 6}, {"c": goal}, fixed=["c"])
    assert found["c"] == reached and substitute(condition, found) is True


def test_the_solver_counts_its_work_and_reads_no_clock():
    x, y, z = mt.dims("x y z")
    symbols = {size.name: size.symbol for size in (x, y, z)}
    spent = []
    for _ in range(2):
        budget = Budget(0.02)
        found = find_witness([x**3 + y**3 == z**3], symbols, {}, budget=budget)
        assert found is NoWitness.UNKNOWN and budget.seconds <= 0
        spent.append(budget.seconds)
    assert spent[0] == spent[1]
