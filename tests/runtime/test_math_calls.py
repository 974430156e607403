"""Calls of `math` on sizes, under any name and in each front end."""

import math
from math import exp, gcd, log2
from math import sqrt as root

import numpy as np
import pytest
import torch

import metatensor as mt
import metatensor.numpy
import metatensor.torch

FRONT_ENDS = {
    "meta": (lambda function: function, np.asarray),
    "numpy": (metatensor.numpy.function, np.asarray),
    "torch": (metatensor.torch.function, torch.from_numpy),
}


def scaled(x):
    return x / root(x.shape[0]) * log2(x.shape[0] - 2) + math.lcm(x.shape[0], 4)


@pytest.mark.parametrize("name", FRONT_ENDS)
def test_a_function_imported_by_name_pins_nothing_and_raises_where_python_does(name):
    mark, convert = FRONT_ENDS[name]
    report = mt.check(mark(scaled), mt.spec("float64[n]"))
    assert report.verdict == "ok"
    assert [report.holds(n=n) for n in range(1, 9)] == [n >= 3 for n in range(1, 9)]
    for x in map(np.ones, (3, 6, 100)):
        np.testing.assert_allclose(report.program.run(x), scaled(convert(x)))


def test_a_divisor_that_fails_is_found():
    report = mt.check(lambda x: x[: gcd(x.shape[0], 12)] + mt.ones(min(4, gcd(12, x.shape[0]))), mt.spec("float32[n]"))
    assert report.verdict == "ok"
    assert [report.holds(n=n) for n in range(1, 26)] == [n % 6 != 0 for n in range(1, 26)]


def test_the_overflow_of_an_exponential_is_a_constraint():
    report = mt.check(lambda x: x / exp(x.shape[0]), mt.spec("float64[n]"))
    assert [needed.text for needed in report.requirements] == ["n <= 709"]


@pytest.mark.parametrize(
    ("model", "verdict"),
    [
        (lambda x: x / 2 ** x.shape[0], "ok"),
        (lambda x: x * (1 << 2 * x.shape[0]), "ok"),
        (lambda x: x * (1 / 2 ** x.shape[0]), "undecided"),
    ],
)
def test_a_power_of_two_is_limited_only_where_pytorch_refuses_it(model, verdict):
    def works(n):
        try:
            return model(torch.ones(n)) is not None
        except (OverflowError, RuntimeError):
            return False

    report = mt.check(metatensor.torch.function(model), mt.spec("float32[n]"))
    assert report.verdict == verdict, str(report)
    sizes = (1, 5, 31, 32, 63, 64, 2000)
    assert [report.holds(n=n) for n in sizes] == list(map(works, sizes))
    np.testing.assert_allclose(report.program.run(np.ones(9, np.float32)), model(torch.ones(9)))


def test_the_divisor_of_two_sizes_divides_both():
    def tiles(x):
        side = gcd(*x.shape)
        return x.view(x.shape[0] // side, side, x.shape[1] // side, side).sum((1, 3))

    report = mt.check(metatensor.torch.function(tiles), mt.spec("float32[h, w]"))
    assert report.ok and not report.requirements, str(report)
    for x in torch.ones(12, 18), torch.ones(5, 7), torch.ones(1, 4):
        np.testing.assert_array_equal(report.program.run(x.numpy()), tiles(x))


def test_the_overflow_of_a_power_of_a_float_is_a_constraint():
    report = mt.check(lambda x: x / 2.0 ** x.shape[0], mt.spec("float64[n]"))
    assert [needed.text for needed in report.requirements] == ["n <= 1023"]
