"""Formulas for Python's functions of numbers, their bounds, and what the solver makes of them, against Python's own."""

import math

import pytest

import metatensor as mt
from metatensor.symbolic import Dim, bounds, substitute
from metatensor.symbolic.export import to_sympy
from metatensor.symbolic.math_functions import MATH_FUNCTIONS, bitwise
from metatensor.symbolic.solver import solve
from metatensor.symbolic.witness import NoWitness

SIZES = [*range(1, 70), 125, 127, 128, 129, 243, 1000, 1333, 1334, 2**29, 2**31 + 1]
n = Dim("n")


class Symbolic:
    """The module `math`, as traced code has it."""

    def __getattr__(self, name):
        plain = getattr(math, name)
        return lambda *args: (plain if isinstance(args[0], int | float) else MATH_FUNCTIONS.get(name, plain))(*args)


FORMULAS = [
    lambda m, n: 2 ** m.ceil(m.log2(n)),
    lambda m, n: 2 ** m.floor(m.log2(3 * n)) - n,
    lambda m, n: 4 ** (m.ceil(m.log2(n + 1)) - 1),
    lambda m, n: 1 << (n - 1).bit_length(),
    lambda m, n: n >> (n.bit_length() // 2),
    lambda m, n: (5 - n).bit_length(),
    lambda m, n: 2 ** m.ceil(m.log(n, 2)),
    lambda m, n: m.floor(m.log(n, 3)),
    lambda m, n: round(2.5 * m.log10(n) - 1),
    lambda m, n: m.isqrt(n) ** 2,
    lambda m, n: m.floor(n * (800 / n)),
    lambda m, n: m.trunc(1333 / n * 1.0),
    lambda m, n: m.ceil(n * 0.1 * 3),
    lambda m, n: round(n / 3 * 1.1 + 2),
    lambda m, n: m.ceil(n / 4 * 1.25),
    lambda m, n: m.floor(10 - m.pow(n, 0.25) / 2),
    lambda m, n: m.gcd(3 * n + 2, n + 10) + m.gcd(2 * n, n),
    lambda m, n: m.lcm(n + 6, 2 * n),
    lambda m, n: (n + 7) & ~7,
    lambda m, n: (3 - n) & 0b101100,
]


@pytest.mark.parametrize("function", FORMULAS)
def test_a_formula_has_pythons_values_within_its_bounds(function):
    formula = function(Symbolic(), n)
    low, high = bounds(formula)
    for size in SIZES:
        assert low <= substitute(formula, {"n": size}) == function(math, size) <= high, size


@pytest.mark.parametrize("function", FORMULAS)
def test_the_solver_rules_out_no_true_value(function):
    formula = function(Symbolic(), n)
    for size in 1, 49, 243, 2**29:
        found = solve([n >= size, n <= size, formula == function(math, size)], {"n": n.symbol}, {"n": 2}, 1)
        assert found is not NoWitness.IMPOSSIBLE, size


@pytest.mark.parametrize("mask", [-12, -1, 0, 5, 24])
def test_bitwise_operators_with_a_constant(mask):
    for kind, function in ("and", int.__and__), ("or", int.__or__), ("xor", int.__xor__):
        formula = bitwise(kind, mask, n - 20)
        assert [substitute(formula, {"n": size}) for size in SIZES] == [function(mask, size - 20) for size in SIZES]


@pytest.mark.parametrize("test", [lambda m, n: 0.1 * n > 2.5, lambda m, n: m.log(n) <= 3, lambda m, n: n * 0.7 <= 4.9])
def test_a_rising_float_against_a_constant_is_a_limit_on_its_size(test):
    condition = test(Symbolic(), n)
    assert condition.kind == "ge"
    assert [substitute(condition, {"n": size}) for size in SIZES] == [test(math, size) for size in SIZES]


def test_a_power_of_two_reads_as_written_and_survives_a_file(tmp_path):
    program = mt.trace(lambda x: mt.zeros(1 << (x.shape[0] - 1).bit_length()), mt.spec("float32[n]"))
    program.save(tmp_path / "padded.mt")
    assert str(mt.load(tmp_path / "padded.mt").outputs.shape[0]) == "(2 ** ceil(log2(n)))"


def test_a_common_divisor_keeps_its_values_in_sympy():
    divisor = MATH_FUNCTIONS["gcd"](n, Dim("m"))
    formula = to_sympy(divisor)
    assert str(divisor) == "gcd(n, m)"
    assert formula.subs(dict(zip(sorted(formula.free_symbols, key=str), (12, 18)))) == 6
