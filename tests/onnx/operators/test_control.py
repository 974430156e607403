"""Branches, loops, sequences and functions."""

import numpy as np
import pytest

import metatensor as mt

from ..oracle import assert_agrees, assert_runs_alike, needs, normal, shapes_of

n = mt.Dim("n")
CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 five = {5}, int64[1] axis = {0},
    bool yes = {1}, float nought = {0}, float ten = {10}, float[1, 2] row = {1, 2}>"""


def model(outputs, steps):
    return f"g (float[n, 2] x) => ({outputs}) {CONSTANTS} {{ s = Shape(x) n = Gather(s, zero) {steps} }}"


def loop(outputs, arguments, state, results, steps):
    """A loop that goes on unless its steps compute `more`."""
    steps += "" if "more =" in steps else " more = Identity(going)"
    body = f"body (int64 i, bool going{state}) => (more, {results}) {{ {steps} }}"
    return f"{outputs} = Loop({arguments}) <body = {body}>"


def branches(then, otherwise):
    return f"y = If(test) <then_branch = a () => (p) {{ p = {then} }}, else_branch = b () => (q) {{ q = {otherwise} }}>"


def test_a_branch_on_sizes_is_two_paths(onnx_file):
    steps = f"test = Greater(n, five) {branches('Add(x, table)', 'Transpose(x)')}"
    report = assert_agrees(onnx_file(model("y", steps), weights={"table": normal(7, 2)}), n=range(1, 9))
    assert report.ok and report.path_count > 1 and not report.value_branches


def test_branches_on_values_are_each_followed_both_ways(onnx_file):
    second = branches("Add(z, bad)", "Identity(z)").replace("(test)", "(other)").replace("p", "p2").replace("q", "q2")
    first = branches("Neg(x)", "Abs(x)").replace("y =", "z =")
    steps = f"t = ReduceSum<keepdims = 0>(x) test = Less(t, nought) other = Greater(t, nought) {first} {second}"
    path = onnx_file(model("y", steps), weights={"bad": normal(2)})
    assert mt.check(mt.load(path)).ok
    for x in np.ones((3, 2), np.float32), -np.ones((3, 2), np.float32):
        assert_runs_alike(path, x=x)
    assert mt.check(mt.load(onnx_file(model("y", steps), weights={"bad": normal(3)}))).verdict == "fault"


@pytest.mark.parametrize(
    ("steps", "shape"),
    [
        (loop("y", "n, yes, row", ", h", "next", "r = Gather(x, i) a = Add(h, r) next = Tanh(a)"), [1, 2]),
        (loop("y", "n, yes", "", "out", "r = Gather(x, i) out = Exp(r)"), [n, 2]),
        (loop("y", "n, yes, row", ", h", "next", "next = Concat<axis = 0>(h, row, row)"), [2 * n + 1, 2]),
        (loop("y", "n, yes", "", "out", "a = Unsqueeze(i, axis) b = Add(a, one) out = Slice(x, a, b)"), [n, 1, 2]),
        (loop("k, y", ", yes, zero", ", at", "next, out",
              "out = Gather(x, at) next = Add(at, two) more = Less(next, n)"), [(n + 1) // 2, 2]),
        ("e = SequenceEmpty() "
         + loop("all", "n, yes, e", ", h", "next", "r = Gather(x, i) next = SequenceInsert(h, r)")
         + " y = ConcatFromSequence<axis = 0>(all)", [2 * n]),
        ("h, y = Scan(row, x) <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1], "
         "body = b (float[1, 2] a, float[2] r) => (float[1, 2] c, float[1, 2] d) { c = Add(a, r) d = Neg(c) }>",
         [1, n, 2]),
    ],
)  # fmt: skip
def test_a_loop_over_a_size_is_proved(onnx_file, steps, shape):
    report = assert_agrees(onnx_file(model("y", steps)), n=[1, 2, 5])
    assert report.ok and not needs(report) and str(shapes_of(report)) == str([shape])


def test_what_a_late_round_requires_is_a_constraint(onnx_file):
    steps = loop("y", "n, yes", "", "out", "out = Gather(table, i)")
    assert needs(assert_agrees(onnx_file(model("y", steps), weights={"table": normal(70, 2)}), n=[70, 71])) == [
        "n <= 70"
    ]


@pytest.mark.parametrize(
    "steps",
    [
        "next = Concat<axis = 0>(h, h)",
        # Only the sixth round fails, which neither the first nor the last shows.
        f"test = Equal(i, five) {branches('MatMul(h, h)', 'Identity(h)').replace('y =', 'next =')}",
        "k = Mod(i, five) r = Gather(table, k) next = Add(h, r)",
    ],
)
def test_a_loop_that_does_not_repeat_is_not_called_ok(onnx_file, steps):
    text = model("y", loop("y", "n, yes, row", ", h", "next", steps))
    with mt.limits(paths=4, operators=300):
        report = assert_agrees(onnx_file(text, weights={"table": normal(4, 2)}), n=[1, 4, 7])
    assert not report.ok or needs(report)


def test_values_end_a_loop(onnx_file):
    steps = "next = Add(h, h) t = ReduceMax<keepdims = 0>(next) more = Less(t, ten) out = Identity(t)"
    path = onnx_file(model("y, z", loop("y, z", ", yes, x", ", h", "next, out", steps)))
    assert mt.check(mt.load(path)).verdict != "fault"
    assert_runs_alike(path, x=np.full((3, 2), 0.01, np.float32))


def test_a_count_from_an_input_runs(onnx_file):
    steps = loop("y", "count, , x", ", h", "next", "next = Add(h, x)")
    path = onnx_file(f"g (float[n] x, int64 count) => (y) {{ {steps} }}")
    assert mt.check(mt.load(path)).ok
    for count in 0, 1, 6:
        assert_runs_alike(path, x=normal(3), count=np.array(count))


def test_an_endless_loop_ends_at_a_limit(onnx_file):
    path = onnx_file(model("y", loop("y", ", yes, one", ", h", "next", "next = Identity(h)")))
    with mt.limits(operators=500):
        assert "operators" in str(mt.check(mt.load(path)).undecided[0])


def test_a_program_with_a_proved_loop_is_not_saved(onnx_file, tmp_path):
    program = mt.load(onnx_file(model("y", loop("y", "n, yes", "", "out", "out = Gather(x, i)"))))
    with pytest.raises(mt.FormatError, match="goes round `n` times"):
        program.save(tmp_path / "model.mtp")


def test_rows_are_mapped_through_a_loop_over_another_size(onnx_file):
    path = onnx_file("""g (float[batch, n] x, float[batch] start) => (y) {
        y = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1], body = b (h, r) => (o) { o = Add(h, r) }> }""")
    x, start = normal(6, 4), normal(6)
    np.testing.assert_allclose(mt.load(path).map(x, start)["y"].compute(), start + x.sum(1), atol=1e-5)


def test_functions_take_their_calls_attributes(onnx_file):
    path = onnx_file(
        """g (float[n, 2] x) => (y) { a = own.Twice<slope = 0.5>(x) y = own.Twice(a) }
        <domain: "own", opset_import: ["": 18, "own": 1]> Twice <slope: float = 0.25> (a) => (c) {
            b = own.Scale<by = @slope>(a) c = LeakyRelu<alpha: float = @slope>(b) }
        <domain: "own", opset_import: ["": 18]> Scale <by> (a) => (b) {
            factor = Constant<value_float: float = @by>() b = Mul(a, factor) }""".replace("by = @", "by: float = @")
    )
    assert assert_agrees(path, n=[1, 3]).ok
