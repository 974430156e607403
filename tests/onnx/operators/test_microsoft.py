"""The operators of `com.microsoft` against onnxruntime."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import metatensor as mt

from ..oracle import assert_agrees, assert_close, needs, normal, session_of


def codes(*shape, dtype=np.uint8, high=256):
    return np.random.default_rng(0).integers(0, high, shape).astype(dtype)


def ints(*values):
    return np.array(values, np.int32)


x, vector, wide = normal(2, 3, 16), normal(16), normal(48)
one_step, keys, half = normal(2, 1, 16), normal(2, 5, 16), normal(2, 3, 8)
past, shared_past, angles = normal(2, 2, 4, 8), normal(2, 1, 4, 8), normal(9, 4)
mask, scale = ints([1, 1, 0], [1, 1, 1]), np.array(0.02, np.float32)
qkv, zero_point = normal(16, 48) / 4, np.array(120, np.uint8)
GROUPS = dict(num_heads=2, kv_num_heads=1)
PROMPT = x, half, -half, None, None, ints(2, 2), np.array(3, np.int32)
STEP = one_step, half[:, :1], half[:, 1:2], shared_past, -shared_past, ints(2, 4), np.array(5, np.int32)
# The operator, its inputs, its attributes, and which of its outputs are compared.
ROWS = [
    ("Gelu", [x], {}, "y"),
    ("BiasGelu", [x, vector], {}, "y"),
    ("FastGelu", [x, vector], {}, "y"),
    ("QuickGelu", [x], dict(alpha=1.5), "y"),
    ("Trilu", [x, np.array(1)], dict(upper=0), "y"),
    ("SkipLayerNormalization", [x, -x[:1] / 2, vector, -vector, vector], dict(epsilon=1e-3), "y--y"),
    ("SkipSimplifiedLayerNormalization", [x, x * x, vector, vector], dict(epsilon=1e-3), "y--y"),
    ("EmbedLayerNormalization", [mask * 3, mask, keys[0], keys[1], x[0], vector, -vector, mask], {}, "yyy"),
    ("FusedMatMul", [x, keys], dict(transB=1, alpha=0.5), "y"),
    ("FusedMatMul", [normal(3, 2, 16), keys], dict(transBatchA=1, transB=1), "y"),
    ("FusedGemm", [x[0], qkv, wide], dict(activation="LeakyRelu", activation_alpha=0.2), "y"),
    ("FusedConv", [past, normal(3, 2, 2, 2)], dict(activation="Clip", activation_params=[0.0, 1.0]), "y"),
    ("QuantizeLinear", [x, scale, zero_point], {}, "y"),
    ("DequantizeLinear", [codes(4, 4), scale, zero_point], {}, "y"),
    ("DynamicQuantizeMatMul", [x, codes(16, 4, high=128), scale, zero_point, normal(4)], {}, "y"),
    ("MatMulIntegerToFloat", [codes(3, 16), codes(16, 4), scale, normal(4), zero_point, codes(4)], {}, "y"),
    ("MatMulNBits", [normal(3, 40), codes(5, 3, 8), normal(5, 3) / 8], dict(K=40, N=5, block_size=16), "y"),
    ("MatMulNBits", [x, codes(5, 1, 8), normal(5, 1), codes(5, 1), None, normal(5)],
     dict(K=16, N=5, block_size=16), "y"),
    ("MatMulNBits", [x, codes(5, 1, 16), normal(5, 1) / 99], dict(K=16, N=5, block_size=16, bits=8), "y"),
    ("GatherBlockQuantized", [codes(6, 16), mask * 5, normal(6, 2), codes(6, 1)], dict(block_size=16), "y"),
    ("GatherBlockQuantized", [codes(6, 16), mask * -2, normal(6, 2)], dict(block_size=16), "y"),
    ("GatherBlockQuantized", [codes(6, 32, dtype=ml_dtypes.int4), mask, normal(6, 2)], dict(block_size=16), "y"),
    ("Attention", [x, qkv, wide, mask], dict(num_heads=2), "y"),
    ("Attention", [x, qkv, wide, ints(2, 3), None, normal(1, 2, 3, 3)], dict(num_heads=2, scale=0.2), "y"),
    ("Attention", [x, qkv, wide, ints(2, 3, 0, 1)], dict(num_heads=2, qkv_hidden_sizes=[8, 8, 32]), "y"),
    ("Attention", [x, qkv, wide, None, np.stack([past, -past])], dict(num_heads=2, unidirectional=1), "yy"),
    ("QAttention", [codes(2, 3, 16), codes(16, 48), wide, scale, scale / 9, ints(2, 3), zero_point, zero_point],
     dict(num_heads=2), "y"),
    ("MultiHeadAttention", [x, keys, -keys, wide, ints(4, 5)], dict(num_heads=2), "y"),
    ("MultiHeadAttention", [x, past, -past], dict(num_heads=2), "y"),
    ("MultiHeadAttention", [x, -x, x * x, None, None, normal(2, 1, 3, 7), past, -past],
     dict(num_heads=2, unidirectional=1), "yyy"),
    ("RotaryEmbedding", [x, np.array([2]), angles, -angles / 2], {}, "y"),
    ("RotaryEmbedding", [past, np.arange(8).reshape(2, 4), angles, -angles / 2], dict(interleaved=1), "y"),
    ("RotaryEmbedding", [x, np.array([0]), angles, angles], dict(num_heads=1, rotary_embedding_dim=8), "y"),
    ("GroupQueryAttention", PROMPT, GROUPS, "yyy"),
    ("GroupQueryAttention", PROMPT, dict(GROUPS, local_window_size=2, softcap=2.0), "y"),
    ("GroupQueryAttention", [normal(2, 3, 32), None, None, *PROMPT[3:]], dict(GROUPS, smooth_softmax=1), "yyy"),
    ("GroupQueryAttention", [*STEP, None, None, None, normal(2, 2, 1, 5), normal(2)], GROUPS, "yyy"),
    ("GroupQueryAttention", [normal(2, 3, 64), *[None] * 4, *PROMPT[5:], normal(9, 8), -normal(9, 8) / 2],
     dict(GROUPS, do_rotary=1), "yyy"),
]  # fmt: skip


@pytest.mark.parametrize(("name", "inputs", "attributes", "outputs"), ROWS, ids=[row[0] for row in ROWS])
def test_an_operator_gives_onnxruntimes_values(tmp_path, name, inputs, attributes, outputs):
    given = ["" if array is None else f"x{position}" for position, array in enumerate(inputs)]
    made = ["" if flag == "-" else f"y{position}" for position, flag in enumerate(outputs)]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(name, given, made, domain="com.microsoft", **attributes)],
        name,
        [],
        [onnx.ValueInfoProto(name=output) for output in made if output],
        [onnx.numpy_helper.from_array(array, key) for key, array in zip(given, inputs) if key],
    )
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    onnx.save(onnx.helper.make_model(graph, ir_version=10, opset_imports=opsets), path := str(tmp_path / "model.onnx"))
    assert_close(mt.load(path).run(), session_of(path).run(None, {}))


def test_fused_embeddings_limit_the_length(onnx_file):
    text = "g (int32[b, n] ids) => (y, ends) { y, ends = com.microsoft.EmbedLayerNormalization(ids, , t, t, , v, v) }"
    path = onnx_file(text, weights={"t": keys[0], "v": vector})
    assert needs(assert_agrees(path, b=[1, 2], n=[1, 5, 6])) == ["n <= 5"]


def test_a_decoder_runs_from_an_empty_cache(onnx_file):
    path = onnx_file("""g (float[1, n, 32] qkv, float[1, 1, past, 8] k, float[1, 1, past, 8] v, int64[1, total] mask)
        => (y, keys, values) <int64 one = {1}, int64[1] axis = {1}> {
        s = Shape(mask) t = Gather(s, one) total = Cast<to = 6>(t)
        count = ReduceSum<keepdims = 0>(mask, axis) l = Sub(count, one) last = Cast<to = 6>(l)
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(
            qkv, , , k, v, last, total) }""")
    program, session, cache = mt.load(path), session_of(path), [normal(1, 1, 0, 8)] * 2
    for count in 3, 1:
        arrays = dict(
            qkv=normal(1, count, 32), k=cache[0], v=cache[1], mask=np.ones((1, cache[0].shape[2] + count), int)
        )
        _, *cache = expected = session.run(None, arrays)
        assert_close(program.run(**arrays), expected)
