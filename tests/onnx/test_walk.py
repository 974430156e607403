"""Faults, declared shapes, unknown operators and memory."""

import numpy as np
import onnx
import pytest

import metatensor as mt

from .oracle import assert_agrees, needs, normal, shapes_of

LINEAR = 'g (float[batch, n] x) => (y) { ["/head/head.0/Gemm"] y = Gemm(x, w) }'


def test_a_fault_names_the_node_its_module_its_line_and_its_operands(onnx_file):
    path = onnx_file(
        'g (float[batch, 8] x) => (y) { ["relu"] h = Relu(x) ["fc"] y = Gemm(h, w) }', weights={"w": normal(9, 2)}
    )
    model = onnx.load(path)
    notes = {
        "name_scopes": "['', 'head', 'head.0', 'linear']",
        "class_hierarchy": "['net.Net', 'torch.nn.Sequential', 'torch.nn.Linear', 'aten.linear.default']",
        "stack_trace": 'File "/src/net.py", line 31, in forward\n    x = self.head(x)\n'
        '  File "/env/site-packages/torch/nn/modules/linear.py", line 134, in forward\n    return F.linear(input)',
    }
    onnx.helper.set_metadata_props(model.graph.node[1], {f"pkg.torch.onnx.{key}": text for key, text in notes.items()})
    onnx.save(model, path)
    (finding,) = mt.check(mt.load(path)).errors
    assert (finding.place.node, finding.file, finding.line) == ("fc", "/src/net.py", 31)
    for part in (
        "Gemm: ",
        "in head.0 (Linear), node fc",
        "x = self.head(x)",
        "float32[batch, 8]",
        "from Relu relu",
        "B ",
    ):
        assert part in str(finding)


def test_a_constraint_names_the_module_that_a_nodes_name_holds(onnx_file):
    (needed,) = assert_agrees(onnx_file(LINEAR, weights={"w": normal(9, 2)}), batch=[1], n=[8, 9]).requirements
    assert (needed.text, needed.place.node, needed.place.scope.path) == ("n == 9", "/head/head.0/Gemm", "head.0")


def test_a_freed_size_shows_where_the_old_one_is_baked_in(onnx_file):
    text = (
        'g (float[1, 6] x) => (float[1, 2, 3] y) <int64[3] s = {1, 2, 3}> { h = Relu(x) ["baked"] y = Reshape(h, s) }'
    )
    report = mt.check(mt.load(onnx_file(text), {"x": mt.spec("float32[batch, 6]")}))
    assert [(needed.text, needed.place.node) for needed in report.requirements] == [("batch == 1", "baked")]
    assert not any("declared" in warning for warning in report.warnings)


@pytest.mark.parametrize(
    "declared", ["float[n, 4]", "float[3, n]", "float[1, 3]", "float[n]", "int64[n, 3]", 'float["2*n", 3]']
)
def test_a_declared_shape_that_contradicts_the_graph_is_a_warning(onnx_file, declared):
    (warning,) = mt.check(mt.load(onnx_file(f"g (float[n, 3] x) => ({declared} y) {{ y = Relu(x) }}"))).warnings
    assert "y is declared as" in warning and "but is float32[n, 3]" in warning


@pytest.mark.parametrize("declared", ["float[n, 3]", "float[other, ?]", 'float["floor(n/1)", 3]'])
def test_a_declared_shape_that_may_be_right_is_none(onnx_file, declared):
    assert not mt.check(mt.load(onnx_file(f"g (float[n, 3] x) => ({declared} y) {{ y = Relu(x) }}"))).warnings


def test_the_inputs_sizes_come_from_the_file(onnx_file):
    text = 'g (float["batch-size", ?, "2*n + 1", "a b"] x, float[n] z) => (y) { y = Relu(x) }'
    assert str(mt.load(onnx_file(text)).inputs[0].value) == "float32[batch_size, x_1, 2*n + 1, a_b]"


@pytest.mark.parametrize("node", ["Add(x, i)", "Sqrt(i)", "Add(x)", "Concat(x, x)", "Softmax<axis = 1.5>(x)"])
def test_a_node_that_no_runtime_loads_is_a_fault(onnx_file, node):
    assert mt.check(mt.load(onnx_file(f"g (float[n] x, int64[n] i) => (y) {{ y = {node} }}"))).verdict == "fault"


UNKNOWN = 'g (float[b, n] x) => (y, z) {} {{ ["odd"] h = own.Mystery(x) y = Gemm(h, w) z = Gemm(x, w) }}'


def test_an_unknown_operator_leaves_only_what_depends_on_it_undecided(onnx_file):
    program = mt.load(onnx_file(UNKNOWN.format(""), weights={"w": normal(9, 2)}))
    report = mt.check(program)
    assert (report.verdict, needs(report), list(report.outputs)) == ("undecided", ["n == 9"], ["z"])
    assert [gap.place.node for gap in report.undecided] == ["odd"] and "own.Mystery" in report.undecided[0].reason
    assert (report.holds(b=1, n=8), report.holds(b=1, n=9)) == (False, None)
    with pytest.raises(mt.UndecidedError, match="Mystery"):
        mt.estimate_memory(program)
    with pytest.raises(mt.RunError, match="Mystery"):
        program.run(normal(1, 9))


def test_a_declared_shape_stands_for_an_unknown_operators_result(onnx_file):
    program = mt.load(onnx_file(UNKNOWN.format("<float[b, 9] h>"), weights={"w": normal(9, 2)}))
    report = mt.check(program)
    assert report.verdict == "undecided" and str(shapes_of(report)) == "[[b, 2], [b, 2]]"
    assert report.assumptions == ["h is taken to be float32[b, 9], as the file declares."]
    assert mt.estimate_memory(program).at(b=1, n=9).peak == 4 * (18 + 9 + 9 + 2)


def test_a_dtype_that_only_our_kernels_lack_is_no_fault(onnx_file):
    (gap,) = mt.check(mt.load(onnx_file("g (uint32[n, n] x) => (y) { y = MatMul(x, x) }"))).undecided
    assert "uint32" in gap.reason


def test_an_unknown_attribute_is_not_passed_over(onnx_file):
    for node in "Relu<leak = 1>(x)", "MaxPool<kernel_shape = [1], leak = 1>(x)":
        (gap,) = mt.check(mt.load(onnx_file(f"g (float[1, 1, n] x) => (y) {{ y = {node} }}"))).undecided
        assert "leak" in gap.reason


def test_each_tensor_is_freed_after_its_last_use_and_a_node_has_no_temporaries(onnx_file):
    path = onnx_file("g (float[n] x) => (y) { a = Exp(x) b = Softsign(a) c = LogSoftmax(b) d = Neg(c) y = Add(d, a) }")
    at = mt.estimate_memory(mt.load(path)).at(n=1000)
    # The input, `a`, and a node's input and output.
    assert at.peak == 4 * 4000 and any("arena" in sentence for sentence in at.assumptions)


def test_weights_of_four_bits_take_half_a_byte(onnx_file):
    import ml_dtypes

    weights = {"w": np.arange(-8, 8).repeat(8).astype(ml_dtypes.int4), "s": np.array(0.5, np.float32)}
    path = onnx_file(
        "g (float[n, 128] x) => (y) { h = DequantizeLinear(w, s) y = Mul(x, h) }", weights=weights, opset=21
    )
    assert_agrees(path, n=[2])
    assert mt.estimate_memory(mt.load(path)).at(n=1).by_kind["parameters"] == 64
