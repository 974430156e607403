"""The standard's node cases for each operator, and what those leave out: free sizes, and rarer attributes."""

import numpy as np
import pytest

import metatensor as mt
from benchmarks.onnx import cases

from ..oracle import assert_agrees, assert_runs_alike, normal, session_of

WITHOUT_VALUES = {"TfIdfVectorizer", "DequantizePacked"}


def test_a_node_case_of_each_operator(tmp_path):
    """`make onnx` runs them all."""
    sample = {}
    for case in cases.all_cases():
        first, *others = case.model.graph.node
        if (
            not others
            and not cases.left_out(case)
            and first.domain != "ai.onnx.ml"
            and first.op_type not in cases.RANDOM
        ):
            sample[first.op_type] = case
    outcomes = {name: cases.judge(case, tmp_path) for name, case in sample.items()}
    assert len(outcomes) > 180 and all(outcome.has_shapes and not outcome.is_wrong for outcome in outcomes.values())
    assert {name for name, outcome in outcomes.items() if not outcome.has_values} == WITHOUT_VALUES


WEIGHTS = {
    "w": normal(2, 2, 3, 2),
    "pads": np.array([0, 0, 2, -1, 0, 0, 1, 3]),
    "scales": np.array([1, 1, 1.5, 0.6], np.float32),
    "sizes": np.array([1, 2, 5, 1]),
    "ends": np.array([[[[0], [-3]]]]),
    "k": np.array([3]),
    "last": np.array(-1),
}


@pytest.mark.parametrize(
    "node",
    [
        'y = Conv<strides = [2, 1], auto_pad = "SAME_LOWER">(x, w)',
        "y = Conv<dilations = [2, 1], pads = [1, 0, 0, 2]>(x, w)",
        "y = ConvTranspose<strides = [2, 3], pads = [1, 0, 0, 1], output_padding = [1, 0]>(x, w)",
        "y = MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 1, 1, 0], ceil_mode = 1>(x)",
        'y = MaxPool<kernel_shape = [3, 3], strides = [2, 1], auto_pad = "SAME_UPPER">(x)',
        "z, y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)",
        "y = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)",
        "y = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1, "
        "count_include_pad = 1>(x)",
        'y = Resize<mode = "linear">(x, , scales)',
        'y = Resize<mode = "nearest", coordinate_transformation_mode = "asymmetric">(x, , scales)',
        'y = Resize<mode = "cubic", coordinate_transformation_mode = "align_corners">(x, , , sizes)',
        "y = Pad(x, pads)",
        'y = Pad<mode = "edge">(x, pads)',
        "y = SpaceToDepth<blocksize = 2>(x)",
        "y, z = TopK(x, k)",
        "y, z = Split<axis = 2, num_outputs = 2>(x)",
        "y = CumSum<exclusive = 1, reverse = 1>(x, last)",
        "y = LogSoftmax<axis = 2>(x)",
        "y = Softsign(x)",
        "y = ConvTranspose<pads = [2, 1, 2, 1]>(x, w)",
        "y = GatherElements<axis = 2>(x, ends)",
    ],
)
def test_an_operator_at_free_sizes(onnx_file, node):
    path = onnx_file(f"g (float[1, 2, h, wide] x) => (y) {{ {node} }}", weights=WEIGHTS, opset=19)
    assert assert_agrees(path, h=[2, 3, 4, 7], wide=[2, 5, 6]).ok


@pytest.mark.parametrize(
    ("node", "gates"),
    [
        ('LSTM<hidden_size = 3, direction = "bidirectional">', 4),
        ('LSTM<hidden_size = 3, direction = "bidirectional", clip = 0.5, input_forget = 1>', 4),
        ('GRU<hidden_size = 3, direction = "bidirectional">', 3),
        ('GRU<hidden_size = 3, direction = "bidirectional", linear_before_reset = 1>', 3),
        ('RNN<hidden_size = 3, direction = "bidirectional", activations = ["Relu", "Softsign"]>', 1),
    ],
)
def test_recurrent_layers_work_for_any_length(onnx_file, node, gates):
    weights = {"w": normal(2, 3 * gates, 4), "r": normal(2, 3 * gates, 3), "b": normal(2, 6 * gates)}
    path = onnx_file(
        f"g (float[t, 2, 4] x, int32[2] ends) => (y, h) {{ y, h = {node}(x, w, r, b, ends) }}", weights=weights
    )
    assert assert_agrees(path, t=[1, 4]).ok
    assert_runs_alike(path, x=normal(5, 2, 4), ends=np.array([3, 5], np.int32))


def test_random_operators_draw_what_their_attributes_say(onnx_file):
    path = onnx_file("""g (float[n] x) => (a, b, c) { a = RandomNormalLike<mean = 5.0, scale = 2.0>(x)
        b = RandomUniformLike<low = 1.0, high = 3.0>(x) c = Bernoulli(x) }""")
    a, b, c = mt.load(path).run(np.full(20_000, 0.25, np.float32), seed=0).values()
    np.testing.assert_allclose([a.mean(), a.std(), b.min(), b.max(), c.mean()], [5, 2, 1, 3, 0.25], atol=0.05)


def test_regions_are_pooled_to_onnxruntimes_shape(onnx_file):
    path = onnx_file("g (float[1, 2, h, h] x, float[n, 5] r) => (y) { y = MaxRoiPool<pooled_shape = [2, 3]>(x, r) }")
    (expected,) = session_of(path).run(None, {"x": normal(1, 2, 4, 4), "r": np.zeros((7, 5), np.float32)})
    assert mt.load(path, {"r": mt.empty(7, 5)}).outputs["y"].shape == expected.shape
