"""NumPy's functions and ufuncs against real NumPy: shape, dtype, view or copy, rejection and values."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import metatensor as mt
from metatensor.numpy import function
from tests.numpy.oracle import compare, sample

pytestmark = pytest.mark.filterwarnings("ignore")
DTYPES = ["float64", "float32", "int64", "int32", "uint8", "bool", "int8", "float16", "uint16", "complex128"]
SHAPES = [(3,), (3, 3), (2, 3), (3, 1), (2, 3, 3), (), (0, 3), (4,)]


def operands(dtypes):
    return st.builds(sample, st.sampled_from(SHAPES), st.sampled_from(dtypes), st.integers(0, 99), st.booleans())


def resolve(name):
    """Looked up at each call, as user code does."""
    return lambda *args, **kwargs: operator.attrgetter(name)(np)(*args, **kwargs)


UFUNCS = sorted({each.__name__ for each in vars(np).values() if isinstance(each, np.ufunc)} - {"isnat"})
OF_ONE = (
    "ravel transpose squeeze flip flipud fliplr rot90 atleast_1d atleast_2d atleast_3d "
    "copy diag diagflat diagonal trace tril triu "
    "zeros_like ones_like nonzero argwhere flatnonzero unique sort real imag angle "
    "sinc fix round nan_to_num isposinf isneginf "
    "isreal iscomplex diff median ptp matrix_transpose unstack shape ndim size "
    "trapezoid vander asarray array ascontiguousarray "
    "fft.fft fft.ifft fft.rfft fft.irfft fft.fft2 fft.ifft2 fft.rfft2 fft.fftshift fft.ifftshift "
    "linalg.norm linalg.vector_norm linalg.matrix_norm"
)
ALONG_AN_AXIS = (
    "sum prod mean std var max min amax amin all any argmax argmin cumsum cumprod "
    "count_nonzero nansum nanprod nanmean nanmax nanmin "
    "nanvar nanstd nancumsum nanmedian cumulative_sum expand_dims flip sort"
)
OF_TWO = (
    "dot inner outer vdot kron tensordot cross append isclose array_equal isin convolve "
    "correlate broadcast_arrays meshgrid full_like polyval"
)
OF_A_LIST = "concatenate stack vstack hstack dstack column_stack"
METHODS = (
    "sum prod mean std var max min all any argmax argmin cumsum cumprod copy flatten ravel "
    "squeeze transpose conj nonzero round trace diagonal"
)
CALLS = {
    **{name: resolve(name) for name in OF_ONE.split()},
    **{f"{name} along an axis": lambda x, name=name: resolve(name)(x, axis=-1) for name in ALONG_AN_AXIS.split()},
    **{f"the method {name}": operator.methodcaller(name) for name in METHODS.split()},
    "average": lambda x: np.average(x, weights=np.ones_like(x) + (x > 1), axis=-1) if x.size and x.ndim else x,
    "reshape": lambda x: x.reshape(-1, 3),
    "reshape by columns": lambda x: np.reshape(x, -1, order="F"),
    "swapaxes": lambda x: x.swapaxes(0, 1),
    "moveaxis": lambda x: np.moveaxis(x, 0, -1),
    "broadcast_to": lambda x: np.broadcast_to(x, (2, 3, 3)),
    "split": lambda x: np.split(x, 3, -1),
    "array_split": lambda x: np.array_split(x, 2, -1),
    "hsplit": lambda x: np.hsplit(x, [1]),
    "tile": lambda x: np.tile(x, (2, 1)),
    "repeat": lambda x: x.repeat(2, -1),
    "roll": lambda x: np.roll(x, 1, -1),
    "delete": lambda x: np.delete(x, -1, -1),
    "take": lambda x: np.take(x, [2, -1], -1),
    "clip": lambda x: x.clip(1, 2.5),
    "astype": lambda x: x.astype("float32"),
    "where": lambda x: np.where(x > 1, x, 0.5),
    "keepdims": lambda x: x.sum((0, -1), keepdims=True),
    "weak scalars": lambda x: (x + 2, 1.5 * x, x / 2, x**2, x + np.float32(1), x == 300),
    "ufunc methods": lambda x: (np.add.reduce(x), np.maximum.accumulate(x), np.multiply.outer(x, x)),
    "reduce by any ufunc": lambda x: (np.hypot.reduce(x, None), np.logical_xor.reduce(x, -1, keepdims=True)),
    "reduce without an identity": lambda x: (np.maximum.reduce(x, initial=1, where=x < 3), np.subtract.reduce(x)),
    "accumulate by any ufunc": lambda x: (np.logical_or.accumulate(x, -1), np.fmin.accumulate(x)),
    "reduceat": lambda x: (np.add.reduceat(x, [0, 2, 1], -1), np.maximum.reduceat(x.ravel(), np.arange(0, x.size, 2))),
    "at by any ufunc": lambda x: (np.logical_xor.at(x, [0, 0, 1], True), np.fmax.at(x, (..., 0), 2), np.sign.at(x, 1)),
    "at with a wider operand": lambda x: np.add.at(x, [0, 0], 0.5 if x.dtype != "uint8" else 1),
    "where in reductions": lambda x: (x.mean(where=x > 0), x.std(where=x > -3), x.all(0, where=x < 0)),
    "average with its weight": lambda x: np.average(x, -1, returned=True) if x.size and x.ndim else x,
    "more sets": lambda x: (np.setxor1d(x, [1, 2]), np.array_equal(x, x, equal_nan=True)),
    "polynomials": lambda x: (np.polyadd(x.ravel(), [1, 2]), np.polysub([1, 2], x.ravel()), np.polyder(x.ravel(), 2)),
    "ix_": lambda x: x[np.ix_(x[:, 0] > 0, [0, -1])],
    "ravel_multi_index": lambda x: np.ravel_multi_index(x.nonzero(), x.shape) if x.size else x,
    "rollaxis": lambda x: (np.rollaxis(x, -1), np.rollaxis(x, 0, x.ndim)),
    "apply_over_axes": lambda x: np.apply_over_axes(np.sum, x, [0, -1]) if x.ndim else x,
    "real_if_close": lambda x: np.real_if_close(x + 1e-20j),
    "place": lambda x: np.place(x, x > 0, np.asarray([1, 0], x.dtype)),
    "indices from an array": lambda x: (*np.triu_indices_from(x, 1), *np.diag_indices_from(x)),
    "interp beyond the ends": lambda x: np.interp(x, [0, 2], [1, 2], -5, 5),
    "rows and columns": lambda x: (np.r_[x.ravel(), 0, 1:3], np.c_[x.ravel(), np.ones(x.size)]),
    "grids": lambda x: (np.mgrid[: x.size, 0:1:3j], *np.ogrid[: x.size, 1:4:2]),
    "block": lambda x: np.block([[x, x], [x, x]]),
    "insert": lambda x: (np.insert(x, 0, 1), np.insert(x, 0, [1], -1)),
    "resize": lambda x: np.resize(x, (2, 5)),
    "apply_along_axis": lambda x: np.apply_along_axis(lambda line: line[None, :2] * 2, 0, x) if x.size else x,
    "piecewise": lambda x: np.piecewise(x, [x > 1], [lambda part: part * 2, 1]),
    "lexsort": lambda x: np.lexsort((x.ravel(), x.ravel() > 0)),
    "sets": lambda x: (np.union1d(x, [1]), np.setdiff1d(x, [1, 2]), np.intersect1d(x, [0, 1, 2])),
    "ediff1d": lambda x: np.ediff1d(x),
    "unwrap": lambda x: np.unwrap(x.ravel() * np.float64(2)),
    "a list of arrays": lambda x: np.mean([x, x], axis=0),
    "polyfit": lambda x: np.polyfit(np.arange(x.size), x.ravel() * np.float64(1), 1) if x.size > 1 else x,
    "flat": lambda x: (x.flat.__setitem__(slice(None, None, 2), [1, 0]), x.flat[::-1])[1],
    "windows": lambda x: np.lib.stride_tricks.sliding_window_view(x, 2, -1),
    "einsum": lambda x: np.einsum("...i,...i->...", x, x),
    "take_along_axis": lambda x: np.take_along_axis(x, np.argsort(x, -1), -1),
    **{
        f"pad {mode}": lambda x, mode=mode: np.pad(x, ((1, 2),), mode) if x.size and x.ndim else x
        for mode in ("constant", "edge", "reflect", "wrap", "symmetric")
    },
}
PAIRED = {
    **{name: resolve(name) for name in OF_TWO.split()},
    **{name: lambda *parts, name=name: resolve(name)(parts) for name in OF_A_LIST.split()},
    "in place": operator.iadd,
    "out": lambda x, y: np.multiply(x, x, out=y),
    "assignment": lambda x, y: operator.setitem(x, ..., y),
    "masked assignment": lambda x, y: operator.setitem(x, x > 1, y.max(initial=0) if y.size else 0),
    "overlapping assignment": lambda x, y: operator.setitem(x, slice(1, None), x[:-1]),
    "copyto": lambda x, y: np.copyto(x, y, where=x > 0),
}


@pytest.mark.parametrize("name", UFUNCS)
@settings(max_examples=12)
@given(st.data())
def test_ufuncs(name, data):
    ufunc = getattr(np, name)
    is_ordered = name in ("maximum", "minimum", "fmax", "fmin", "less", "less_equal", "greater", "greater_equal")
    inputs = [data.draw(operands(DTYPES[:-1] if is_ordered else DTYPES)) for _ in range(ufunc.nin)]
    # What the integer 0 inverts to depends on the processor.
    compare(ufunc, *inputs, compares_values=name != "reciprocal" or inputs[0].all())


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=12)
@given(operands(DTYPES[:6]))
def test_functions_of_one_array(name, x):
    compare(CALLS[name], x)


def test_an_array_of_negative_integer_exponents_is_refused():
    compare(np.power, np.array([2, 3]), np.array([2, -1]))


def test_the_median_of_no_elements():
    compare(CALLS["median"], np.zeros((0, 3)))


@pytest.mark.parametrize("name", PAIRED)
@settings(max_examples=25)
@given(operands(DTYPES[:5]), operands(DTYPES[:5]))
def test_functions_of_two_arrays(name, x, y):
    compare(PAIRED[name], x, y)


MORE = {
    **{
        f"linalg.{name}": resolve(f"linalg.{name}")
        for name in ["det", "slogdet", "inv", "pinv", "cholesky", "eigvalsh", "svdvals", "matrix_rank", "cond"]
    },
    "identity": lambda a: np.identity(len(a), int),
    "nan_to_num in place": lambda a: (np.nan_to_num(z := a * np.nan + 1j, copy=False), z),
    "unwrap": lambda a: np.unwrap(a * 9, None, 0),
    "linalg.solve": lambda a: (np.linalg.solve(a, a[0]), np.linalg.solve(a, a[:, :2])),
    "linalg.lstsq": lambda a: np.linalg.lstsq(a[:, :2], a[0]),
    "linalg.qr": lambda a: operator.matmul(*np.linalg.qr(a)),
    "linalg.svd": lambda a: abs(np.linalg.svd(a).Vh),
    "linalg.eigh": lambda a: abs(np.linalg.eigh(a).eigenvectors),
    "linalg.matrix_power": lambda a: np.linalg.matrix_power(a, -3),
    "statistics": lambda a: (
        np.cov(a),
        np.corrcoef(a),
        np.quantile(a, [0.2, 0.9], 1),
        np.percentile(a, 30),
        *np.histogram(a, 3),
        *np.gradient(a),
    ),
    "searching": lambda a: (
        np.searchsorted(np.sort(a[0]), a),
        np.digitize(a, [0, 5]),
        np.interp(a, [0, 9], [1, 2]),
        *np.unique(a > 0, True, True, True),
    ),
    "counting": lambda a: (
        np.bincount(a.argmax(0), minlength=4),
        np.select([a > 1], [a]),
        np.choose(a > 1, [a, -a]),
        np.compress([1, 0, 1], a, 0),
    ),
    "ufunc.at": lambda a: (
        np.add.at(a, [0, 0, 1], 1),
        np.maximum.at(a, (0, [1, 1]), [50, 9]),
        np.fill_diagonal(a, 3),
        a,
    )[3],
    "creation": lambda a: (
        np.arange(1, 7, 2),
        np.arange(0, 1, 0.3),
        np.linspace(0, 1, 4),
        np.eye(3, k=1),
        np.tri(3),
        np.full((2,), 7),
        np.indices((2, 3)),
        np.hanning(5),
        np.logspace(0, 2, 3),
        *np.triu_indices(3, 1),
    ),
}


@pytest.mark.parametrize("name", MORE)
@settings(max_examples=4)
@given(st.integers(0, 99), st.sampled_from(DTYPES[:3]))
def test_functions_of_a_positive_definite_matrix(name, seed, dtype):
    root = sample((4, 4), dtype, seed, False)
    compare(MORE[name], root @ root.T + np.eye(4, dtype=dtype))


WITH_GAPS = {
    **{
        name: lambda x, axis, name=name: resolve(name)(x, axis) for name in ("nanmedian", "nanvar", "nanmean", "median")
    },
    "nanstd of too few": lambda x, axis: np.nanstd(x, axis, ddof=2, keepdims=True),
    "nanmean in float64": lambda x, axis: np.nanmean(x, axis, np.float64, where=x < 3),
    "nanmax with a start": lambda x, axis: np.nanmax(x, axis, initial=0, where=x < 3),
    "nanquantile": lambda x, axis: np.nanquantile(x, 0.3, axis, keepdims=True),
    "nanpercentile": lambda x, axis: np.nanpercentile(x.astype(float), [0, 35, 100], axis),
    **{
        f"{name} {method}": lambda x, axis, name=name, method=method: resolve(name)(x, 0.7, axis, method=method)
        for name in ("quantile", "nanquantile")
        for method in ("lower", "higher", "nearest", "midpoint")
    },
}


@pytest.mark.parametrize("name", WITH_GAPS)
@pytest.mark.parametrize("dtype", ["float64", "float32", "int32"])
def test_statistics_of_data_with_gaps(name, dtype):
    x = sample((5, 4), dtype, 0, False)
    if x.dtype.kind == "f":
        x[[0, 1, 1], [1, 1, 2]] = x[:, 3] = np.nan
    compare(lambda x: [WITH_GAPS[name](x, axis) for axis in (0, -1, None)], x)


@pytest.mark.parametrize("matrix", [[[2.0, 1], [1, 3]], [[0.0, -1], [1, 0]], [[1, 2], [3, 4]], [[2 + 0j, 0], [0, 1]]])
def test_eigenvalues_are_real_where_numpys_are(matrix):
    def decomposed(a):
        values, vectors = np.linalg.eig(a)
        return vectors @ np.diag(values) @ np.linalg.inv(vectors), np.sort(np.linalg.eigvals(a))

    a = np.array(matrix)
    results = mt.trace(function(decomposed), mt.spec(f"{a.dtype}[n, n]")).run(a)
    for ours, theirs in zip(results, decomposed(a), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12, strict=True)


def test_complex_numbers_are_ordered_by_their_real_parts_first():
    x = np.array([[1 + 2j, 1 - 1j, complex(0, np.nan)], [3j, -1 + 5j, 2j]])
    compare(lambda x: (np.sort(x), np.argsort(x, 0), x.max(1), x.argmax(1), x.argmin(), np.nanmin(x)), x)


def test_reduceat_needs_its_indices_to_exist():
    report = mt.check(function(lambda x: np.add.reduceat(x, [0, 2, 5])), mt.spec("f32[n]"))
    assert report.holds(n=6)
    assert not report.holds(n=5)


@pytest.mark.parametrize("option", ["tol", "rtol"])
def test_each_matrix_may_have_its_own_tolerance_for_its_rank(option):
    def ranks(matrices, limits):
        return np.linalg.matrix_rank(matrices, **{option: limits})

    arrays = np.stack([np.diag([2.0, 0.3, 0.01])] * 3), np.array([0.001, 0.2, 0.5])
    program = mt.trace(function(ranks), mt.spec("float64[n, 3, 3]"), mt.spec("float64[n]"))
    np.testing.assert_array_equal(program.run(*arrays), ranks(*arrays), strict=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda a: (np.fill_diagonal(a, []), a)[1],
        lambda a: np.linspace(1, 2, 1, retstep=True)[1] + a,
        lambda a: np.linspace(1, 2, 1, endpoint=False, retstep=True)[1] + a,
        *[
            lambda a, dtype=dtype, limits=limits: np.arange(*limits, dtype=dtype)
            for dtype in ("float64", "float32", "float16", "int64")
            for limits in ((0.1, 9, 0.3), (1000.1, 1010, 0.01), (7, -3.3, -1.7), (1, 0, 0.5), (1, 1.2, 0.5))
        ],
    ],
)
def test_corner_cases_give_numpys_values_to_the_last_bit(call):
    ours = mt.trace(function(call), np.ones((2, 2))).run(np.ones((2, 2)))
    np.testing.assert_array_equal(ours, call(np.ones((2, 2))), strict=True)
