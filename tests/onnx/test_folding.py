"""Shape arithmetic stays symbolic, and gives the sizes that onnxruntime computes."""

import numpy as np
import pytest

import metatensor as mt

from .oracle import assert_agrees, assert_runs_alike, needs, normal, shapes_of

n, m = mt.dims("n m")
CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] five = {5}, int64[1] back = {-1},
    int64[1] far = {-9223372036854775807}, float[1] half = {0.5}, float[1] third = {0.33333334},
    float[1] three = {3}>"""
PRELUDE = "s = Shape(x) n = Gather(s, zero) m = Slice(s, one, two) f = Cast<to = 1>(n)"


def with_shape(steps):
    return f"g (float[n, m] x) => (float[] y) {CONSTANTS} {{ {PRELUDE} {steps} y = ConstantOfShape(t) }}".replace(
        "float[] y", "y"
    )


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("a = Mul(n, m) b = Add(a, one) t = Concat<axis = 0>(b, two)", [n * m + 1, 2]),
        ("a = Sub(n, five) b = Div(a, two) t = Abs(b)", None),
        ("a = Sub(n, five) t = Mod(a, five)", [n % 5]),
        ("a = Sub(n, five) b = Mod<fmod = 1>(a, two) t = Add(b, one)", None),
        ("a = Concat<axis = 0>(back, m) e = Equal(a, back) t = Where(e, one, a)", [1, m]),
        ("e = Less(n, m) t = Where(e, n, five)", None),
        ("e = Greater(n, two) o = Not(e) t = Cast<to = 7>(o)", None),
        ("a = Mul(f, half) b = Floor(a) t = Cast<to = 7>(b)", [n // 2]),
        ("a = Mul(f, third) t = Cast<to = 7>(a)", [n // 3]),
        ("a = Div(f, three) b = Ceil(a) t = Cast<to = 7>(b)", [(n + 2) // 3]),
        ("a = Sub(f, three) b = Div(a, three) c = Add(b, three) d = Floor(c) t = Cast<to = 7>(d)", [n // 3 + 2]),
        ("t = ReduceProd(s)", [n * m]),
        ("t = Slice(s, back, far, zero, back)", [m, n]),
        ("a = Cast<to = 6>(s) b = Cast<to = 7>(a) t = Min(b, five)", None),
        ("a, b = Split<num_outputs = 2>(s) c = Pow(b, two) t = Expand(c, two)", [m * m, m * m]),
        ("a = Size(x) b = Unsqueeze(a, zero) t = Clip(b, , five)", None),
    ],
)
def test_sizes_stay_formulas(onnx_file, steps, expected):
    report = assert_agrees(onnx_file(with_shape(steps)), n=range(1, 10), m=[1, 4])
    (shape,) = shapes_of(report)
    assert report.ok and not report.program.nodes[0].call.binds
    assert expected is None or all(ours is theirs or ours == theirs is True for ours, theirs in zip(shape, expected))


def test_a_float_product_that_rounds_is_computed_as_float32(onnx_file):
    """In float64, 10 times float32's 0.7 is below 7."""
    path = onnx_file(with_shape("c = Constant<value_floats = [0.7]>() a = Mul(f, c) t = Cast<to = 7>(a)"))
    for size in 9, 10, 20, 30, 90:
        assert_runs_alike(path, x=normal(size, 1))


def test_a_size_that_values_decide_is_one_symbol(onnx_file):
    path = onnx_file("""g (int64[n] lengths) => (y, z) <int64 zero = {0}, int64 one = {1}, int64[1] axis = {0}> {
        longest = ReduceMax<keepdims = 0>(lengths) y = Range(zero, longest, one)
        more = Add(longest, one) a = Unsqueeze(more, axis) b = Unsqueeze(longest, axis) s = Concat<axis = 0>(a, b)
        z = ConstantOfShape(s) }""")
    (steps,), (rows, columns) = shapes_of(mt.check(mt.load(path)))
    assert len(steps.symbols | rows.symbols) == 1 and rows - columns == 1
    assert_runs_alike(path, lengths=np.array([3, 7, 2]))


def test_a_range_takes_its_step_from_an_input(onnx_file):
    path = onnx_file("g (int64 start, int64 step) => (y) <int64 end = {4}> { y = Range(start, end, step) }")
    assert mt.estimate_memory(mt.load(path)).parameter_count == 0 and mt.check(mt.load(path)).verdict != "fault"
    for start, step in (-3, 2), (11, -3), (9, 1):
        assert_runs_alike(path, start=np.array(start), step=np.array(step))


def test_the_same_mask_has_one_count(onnx_file):
    path = onnx_file("""g (float[n] x) => (y) <float zero = {0}> {
        mask = Greater(x, zero) a = NonZero(mask) s = Shape(x) same = Expand(mask, s)
        b = NonZero(same) y = Add(a, b) }""")
    report = assert_agrees(path, n=[1, 6])
    assert report.path_count == 1 and not report.value_branches


def test_two_named_sizes_broadcast_if_they_are_equal_or_one_is_1(onnx_file):
    report = assert_agrees(onnx_file("g (float[n] a, float[m] b) => (y) { y = Add(a, b) }"), n=[1, 2, 3], m=[1, 2, 3])
    assert len(needs(report)) == 1


def test_a_table_of_positions_limits_the_length(onnx_file):
    text = """g (float[n, 4] x) => (y) <int64 zero = {0}, int64 one = {1}> {
        s = Shape(x) n = Gather(s, zero) at = Range(zero, n, one) rows = Gather(table, at) y = Add(x, rows) }"""
    assert needs(assert_agrees(onnx_file(text, weights={"table": normal(80, 4)}), n=[1, 80, 81])) == ["n <= 80"]


def test_positions_that_are_counted_from_the_tokens_limit_the_length(onnx_file):
    text = """g (int64[n] ids) => (y) <int64 zero = {0}> { padding = Equal(ids, zero) kept = Not(padding)
        mask = Cast<to = 7>(kept) counts = CumSum(mask, zero) at = Mul(counts, mask) y = Gather(table, at) }"""
    assert needs(assert_agrees(onnx_file(text, weights={"table": normal(80, 4)}), n=[1, 79, 80])) == ["n <= 79"]


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_are_clamped_at_every_size(onnx_file, step):
    pairs = [(1, -1), (-3, 9), (2, 4), (-2, -9), (9, 0), (-9, -(2**63)), (2**63 - 1, 1)]
    slices = " ".join(f"y{at} = Slice(x, start{at}, end{at}, axis, step)" for at in range(len(pairs)))
    weights = {
        f"{name}{at}": np.array([end]) for at, pair in enumerate(pairs) for name, end in zip(("start", "end"), pair)
    }
    text = f"g (float[n] x) => ({', '.join(f'y{at}' for at in range(len(pairs)))}) {{ {slices} }}"
    path = onnx_file(text, weights=weights | {"axis": np.array([0]), "step": np.array([step])})
    assert assert_agrees(path, n=[1, 2, 3, 5, 11]).ok
