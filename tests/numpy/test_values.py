"""Exact values where NumPy is particular: orders, ends, NaN, infinity, uint64, and what it refuses."""

import numpy as np
import pytest

import metatensor as mt
from metatensor.numpy import function
from tests.numpy.oracle import flat

pytestmark = pytest.mark.filterwarnings("ignore")
MATRIX = np.array([[3, -1, 2], [0.5, 4, 7]])
ODD = np.array([1, np.nan, np.inf, np.nan, -np.inf, -0.0, 2])
UNSIGNED = np.array([2**63 + 5, 3, 2**64 - 1, 7], "uint64")
TENTHS = np.array([0.1, 0.2, 0.3], "float32")
NOISE = np.random.default_rng(0).normal(size=(30, 5))
INTEGERS = np.array([2, -1, 0, 3])


def run(call, x):
    spec = mt.spec(f"{x.dtype}[{'n, m' if x.ndim == 2 else 'n'}]")
    return mt.check(function(call), spec).all_paths().run(x)


CASES = {
    "memory order": (MATRIX, lambda x: (x.T.ravel("K"), x[::-1].T.ravel("K"), (x.T * 2).flatten("k"))),
    "either order": (MATRIX, lambda x: (x.T.flatten("A"), x.T.reshape(-1, order="A"), x.T.copy("A").ravel("K"))),
    "either order of one row": (np.arange(6.0)[:, None], lambda x: x.T.reshape(2, -1, order="A")),
    "flags of one row": (MATRIX[:1], lambda x: x * 2 if x.T.flags["C"] else x),
    "ends": (np.zeros(8), lambda x: (np.linspace(0, 0.9, x.size), np.linspace(1e17, 1, 4), np.geomspace(1, 1000, 4))),
    "one point": (np.zeros(1), lambda x: np.linspace(2, 3, x.size)),
    "unique": (ODD, lambda x: (*np.unique(x, True, True, True), np.unique(x, equal_nan=False), np.union1d(x, x))),
    "unique complex": (MATRIX, lambda x: np.unique(x.round(-1) + 1j)),
    "median": (ODD, lambda x: (np.median(x[[0, 2, 2]]), np.median(x[[0, 2]]), np.median(x), np.median(x[:0]))),
    "modf and heaviside": (ODD, lambda x: (*np.modf(x), np.heaviside(x, 0.5))),
    "edges": ((np.arange(11) / 10).astype("f4"), lambda x: (*np.histogram(x, 10, (0, 1)), *np.histogram(x, 7))),
    "uint64 arithmetic": (UNSIGNED, lambda x: (x // 3, x % 7, x >> 1, abs(x), np.gcd(x, 6), x**x, x * (2**64 - 3))),
    "uint64 order": (UNSIGNED, lambda x: (x > -1, x < INTEGERS, x.max(), x.argmin(), np.searchsorted(np.sort(x), x))),
    "integer division by 0": (INTEGERS, lambda x: (x // 0, 5 % x, np.fmod(x, x))),
    "comparison with None": (MATRIX, lambda x: x != None),  # noqa: E711
    "rounding to hundred thousands": (np.arange(40) * 1e5 + 7, lambda x: (x.round(-5), x.astype(int).round(-5))),
    "correlations within 1": (NOISE, lambda x: abs(np.corrcoef(np.concatenate([x, 3 * x]))).max() <= 1),
    "points on knots": (np.arange(4.0), lambda x: np.interp(x, [0, 1, 2, 2], [1, np.inf, 5, 6])),
    "complex heights": (np.arange(4.0), lambda x: np.interp(x, [0, 4], [1j, 4])),
    "Python's numbers among float32": (TENTHS, lambda x: (np.isin(x, 0.2), np.searchsorted(x, 0.2, "right"))),
    "tolerances": (MATRIX, lambda x: np.isclose(x, 3, atol=x)),
}


@pytest.mark.parametrize("name", CASES)
def test_values_are_numpys(name):
    x, call = CASES[name]
    for ours, theirs in zip(flat(run(call, x)), flat(call(x)), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


REFUSED = {
    "not positive definite": (MATRIX, lambda x: np.linalg.cholesky(x[:, :2] - 3)),
    "inv: the matrix is singular": (MATRIX, lambda x: np.linalg.inv(x[:, :2] * 0).shape),
    "solve: the matrix is singular": (MATRIX, lambda x: np.linalg.solve(x[:, :2] * 0, x)),
    "negative powers": (INTEGERS, lambda x: 2**x),
    "bincount": (INTEGERS, lambda x: np.bincount(x)),
    "from 0 to 1": (MATRIX, lambda x: np.quantile(x, x[0])),
    "sum to 0": (MATRIX, lambda x: np.average(x, weights=x * 0)),
    "rise or fall": (MATRIX, lambda x: np.digitize(x, x[0])),
    "finite": (ODD, lambda x: np.histogram(x)),
    "nothing but NaN": (ODD, lambda x: np.nanargmax(x[[1, 3]])),
    "scale": (INTEGERS, lambda x: np.random.normal(0, x)),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_run_refuses_the_values_that_numpy_refuses(reason):
    x, call = REFUSED[reason]
    with pytest.raises((ValueError, ZeroDivisionError)):
        call(x)
    with pytest.raises(mt.RunError, match=reason):
        run(call, x)


MISTAKES = {
    "weights that only broadcast": (MATRIX, lambda x: np.average(x, 0, x[:, :1])),
    "one weight for a whole axis": (MATRIX, lambda x: np.average(x, 1, x[0, :1])),
    "more spacings than axes": (MATRIX, lambda x: np.gradient(x, 1, 2, 3)),
    "a condition of integers": (INTEGERS, lambda x: np.select([x], [x])),
    "an unknown mode": (INTEGERS, lambda x: np.take(x, [1], mode="warp")),
    "an unknown indexing": (INTEGERS, lambda x: np.meshgrid(x, x, indexing="ji")),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_arguments_that_numpy_refuses_are_faults(name):
    x, call = MISTAKES[name]
    with pytest.raises((ValueError, TypeError)) as refusal:
        call(x)
    with pytest.raises(refusal.type):
        mt.trace(function(call), x)


def test_an_order_that_depends_on_an_unknown_layout_is_undecided():
    assert mt.check(function(lambda x: x[:, [2, 0]].ravel("K")), MATRIX).verdict == "undecided"


def seeded(x):
    np.random.seed(3)
    before = np.random.randn(3)
    drawn = np.random.uniform(-1, 1, x.size), np.random.normal(x, 2), np.random.randint(9, size=x.shape)
    after = np.random.rand(2), np.random.permutation(x), np.random.randn()
    np.random.seed(3)
    return before, *drawn, *after, np.random.random(x.size)


@pytest.mark.parametrize("executor", ["numpy", "torch"])
def test_a_seed_gives_numpys_numbers_at_any_size(executor, tmp_path):
    np.random.seed(1)
    mt.trace(function(seeded), mt.spec("f64[n]")).save(tmp_path / "seeded.mtp")
    assert np.random.rand() == np.random.RandomState(1).rand()
    for x in np.arange(1.0), np.arange(5.0):
        for ours, theirs in zip(mt.load(tmp_path / "seeded.mtp").run(x, executor=executor), seeded(x), strict=True):
            np.testing.assert_array_equal(ours, theirs)


def test_a_draw_that_cannot_follow_the_seed_is_undecided():
    def mixed(x):
        np.random.seed(0)
        return np.random.rand(x.size) + np.random.beta(1, 2)

    assert mt.check(function(mixed), mt.spec("f64[n]")).verdict == "undecided"


GENERATOR = np.random.default_rng(0)
DRAWS = {
    "array": lambda x: x + np.random.rand(4),
    "number": lambda x: x + np.random.normal(),
    "untraced function": lambda x: x + np.random.beta(1, 2, 4),
    "new generator": lambda x: x + np.random.default_rng().random(4),
    "outer generator": lambda x: x + GENERATOR.random(4),
}


@pytest.mark.parametrize("name", DRAWS)
def test_each_run_draws_new_numbers_unless_the_function_seeds_them(name, tmp_path):
    program = mt.trace(function(DRAWS[name]), mt.spec("f64[4]"))
    if name == "array":
        program.save(tmp_path / "p.mtp")
        program = mt.load(tmp_path / "p.mtp")
    else:
        with pytest.raises(mt.FormatError, match="the same in every run"):
            program.save(tmp_path / "p.mtp")
    assert len({program.run(np.zeros(4))[0] for _ in range(3)}) == 3


@pytest.mark.parametrize("call", [lambda x: (x * 2).ravel("K"), lambda x: x.reshape(-1, order="A")])
def test_reading_in_the_order_of_memory_refuses_an_input_of_another_order(call, tmp_path):
    mt.trace(function(call), mt.spec("f64[n, m]")).save(tmp_path / "p.mtp")
    program, by_columns = mt.load(tmp_path / "p.mtp"), np.asfortranarray(MATRIX)
    np.testing.assert_array_equal(program.run(MATRIX), call(MATRIX))
    with pytest.raises(mt.RunError, match="trace with an array of its order"):
        program.run(by_columns)
    np.testing.assert_array_equal(mt.trace(function(call), by_columns).run(by_columns), call(by_columns))
