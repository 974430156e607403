"""Attention on a modelled GPU, from the user's call to memory and verdicts."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

import metatensor as mt
from metatensor import functional as meta_functional
from metatensor.torch import fake_mode, function
from tests.memory_oracle import real_peak

pytestmark = pytest.mark.filterwarnings("ignore")
HEADS = mt.spec("float16[batch, 4, seq, 64]@cuda")
FLASH, EFFICIENT, CUDNN, MATH = (
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.MATH,
)


def kernel_of(program):
    fused = [node.operator for node in program.nodes if node.operator.startswith("_scaled_dot_product")]
    return fused[0].split("_")[4] if fused else "math"


def attend(x, mask=None):
    return F.scaled_dot_product_attention(x, x, x, mask)


def only(*backends, **options):
    def run(*operands):
        with sdpa_kernel(list(backends), **options):
            return attend(*operands)

    return function(run)


@pytest.mark.parametrize(
    ("card", "call", "kernel"),
    [
        ("h100", function(attend), "cudnn"),
        ("h100", only(FLASH, CUDNN), "cudnn"),
        ("h100", only(FLASH, CUDNN, set_priority=True), "flash"),
        ("h100", only(FLASH, EFFICIENT, MATH, CUDNN, set_priority=True), "flash"),
        ("4090", only(CUDNN, MATH), "math"),
        ("4090", only(CUDNN, MATH, set_priority=True), "cudnn"),
        ("t4", only(FLASH, EFFICIENT), "efficient"),
    ],
)
def test_enabled_kernels_are_tried_in_the_cards_order_or_the_users(card, call, kernel):
    with mt.gpu(card):
        assert kernel_of(mt.trace(call, HEADS)) == kernel


def test_an_order_ends_with_its_block_and_one_around_the_trace_counts():
    def after_a_block(x):
        with sdpa_kernel([EFFICIENT], set_priority=True):
            pass
        return attend(x)

    with mt.gpu("h100"):
        assert kernel_of(mt.trace(function(after_a_block), HEADS)) == "cudnn"
        with sdpa_kernel([EFFICIENT, CUDNN], set_priority=True):
            assert kernel_of(mt.trace(function(attend), HEADS)) == "efficient"
    assert kernel_of(mt.trace(function(attend), HEADS)) == "flash"


@pytest.mark.parametrize(
    ("card", "dtype", "expected"),
    [("h100", "float16", [True] * 3), ("h100", "float32", [False, True, False]), ("t4", "bfloat16", [False] * 3)],
)
def test_code_that_asks_for_a_kernel_gets_the_cards_answer(card, dtype, expected):
    backend = torch.backends.cuda
    questions = backend.can_use_flash_attention, backend.can_use_efficient_attention, backend.can_use_cudnn_attention

    def ask(x):
        params = backend.SDPAParams(x, x, x, None, 0.0, False, False)
        assert backend.is_flash_attention_available() and [each(params) for each in questions] == expected
        with sdpa_kernel(MATH):
            assert not any(each(params) for each in questions)
        return x

    with mt.gpu(card):
        assert mt.check(function(ask), mt.spec(f"{dtype}[2, 4, 16, 64]@cuda")).ok


def test_a_causal_bias_is_no_fault_of_the_model():
    def with_bias(x):
        return attend(x, causal_lower_right(x.shape[2], x.shape[2]))

    assert mt.check(function(with_bias), HEADS).verdict == "undecided"


def test_it_is_a_fault_if_no_enabled_kernel_fits():
    with mt.gpu("t4"):
        report = mt.check(only(FLASH), HEADS)
    assert report.verdict == "fault" and "flash attention needs compute capability 8.0" in str(report)
    assert mt.check(only(FLASH), HEADS).ok
    assert "takes no float32" in str(mt.check(only(FLASH), mt.spec("float32[b, 4, n, 64]@cuda")))


def test_sizes_that_the_only_kernel_needs_are_constraints():
    def causal(query, key):
        with sdpa_kernel(FLASH):
            return F.scaled_dot_product_attention(query, key, key, is_causal=True)

    report = mt.check(function(causal), HEADS, mt.spec("float16[batch, 4, past, 64]@cuda"))
    assert report.holds(batch=2, seq=5, past=5) and not report.holds(batch=2, seq=5, past=6)


def test_the_efficient_kernel_refuses_a_mask_of_another_dtype():
    assert mt.check(function(attend), HEADS, mt.spec("float32[seq, seq]@cuda")).verdict == "fault"


@pytest.mark.parametrize(("seq", "padded"), [(1024, 0), (1021, 1024), (1025, 1032), (2048, 0)])
@pytest.mark.parametrize("attention", [F.scaled_dot_product_attention, meta_functional.scaled_dot_product_attention])
def test_a_mask_is_copied_just_at_the_sizes_at_which_its_rows_are_unaligned(attention, seq, padded):
    def masked(x, mask):
        return attention(x, x, x, mask)

    call = function(masked) if attention is F.scaled_dot_product_attention else masked
    at = mt.estimate_memory(call, HEADS, mt.spec("float16[seq, seq]@cuda")).at(batch=1, seq=seq)
    assert at.peak == 2 * (2 * 4 * seq * 64 + seq * seq + seq * padded)


def test_equal_batches_of_two_names_take_a_fused_kernel_at_those_sizes():
    def cross(query, key):
        return F.scaled_dot_product_attention(query, key, key)

    memory = mt.estimate_memory(function(cross), HEADS, mt.spec("float16[other, 4, seq, 64]@cuda"))
    assert memory.at(batch=2, other=2, seq=4096).peak < 4 * 2 * 4 * 4096 * 64 * 2


@pytest.mark.parametrize("backward", [False, True])
def test_the_math_kernel_takes_what_it_takes_on_the_cpu_and_the_softmaxs_temporary(backward):
    def step(x):
        with sdpa_kernel(MATH):
            y = attend(x.detach().requires_grad_(backward))
        if backward:
            y.sum().backward()

    with mt.gpu("t4"):
        estimate = mt.estimate_memory(function(step), mt.spec("bfloat16[1, 2, n, 16]@cuda")).at(n=512).peak
    real = real_peak(step, torch.rand(1, 2, 512, 16, dtype=torch.bfloat16))
    assert estimate == pytest.approx(real + backward * 2 * 512 * 512 * 4, rel=0.03)


@pytest.mark.parametrize("card", ["t4", "a100-80gb", "h100"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("is_masked", [False, True])
def test_metatensors_attention_takes_pytorchs_kernel_and_gives_its_values(card, dtype, is_masked):
    def grouped(attention):
        return lambda x, mask: attention(x, x[:, :2], x[:, 2:], mask if is_masked else None, enable_gqa=True)

    specs = mt.spec(f"{dtype}[batch, 4, seq, 8]@cuda"), mt.spec("bool[seq, seq]@cuda")
    with mt.gpu(card):
        ours = mt.trace(grouped(meta_functional.scaled_dot_product_attention), *specs)
        assert kernel_of(ours) == kernel_of(mt.trace(function(grouped(F.scaled_dot_product_attention)), *specs))
    x, mask = torch.randn(2, 4, 5, 8).to(getattr(torch, dtype)), torch.ones(5, 5, dtype=torch.bool).tril()
    expected = grouped(F.scaled_dot_product_attention)(x.float(), mask)
    np.testing.assert_allclose(ours.run(x, mask).astype("float32"), expected, atol=0.05)


def test_dropout_in_a_fused_kernel_keeps_the_mean():
    def dropped(x):
        return meta_functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    result = mt.trace(dropped, mt.spec("float32[1, 4, n, 8]@cuda")).run(np.ones((1, 4, 64, 8), "float32"), seed=0)
    assert result.mean() == pytest.approx(1, abs=0.05) and result.std() > 0.05


def test_named_axes_fold_into_the_batch_of_a_fused_kernel():
    x, outer = mt.empty((3, 2, 4, 16, 8), dtype="float16", device="cuda"), mt.Dim("outer")
    result = meta_functional.scaled_dot_product_attention(x[outer], x[outer], x[outer])
    assert result.order(outer).shape == x.shape


def test_the_kernel_and_its_reason_are_stated():
    with mt.gpu("t4"):
        graph = mt.trace(function(attend), mt.spec("bfloat16[b, 4, n, 64]@cuda"))._graph
    (sentence,) = graph.memory.assumptions
    assert "math kernel" in sentence and "no bfloat16 before Ampere" in sentence


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, **options).eval()


@pytest.mark.parametrize("options", [{}, dict(norm_first=True, activation="gelu")])
def test_the_encoder_layers_fast_path_holds_no_scores_and_gives_eagers_values(options):
    layer, x = encoder_layer(**options), torch.randn(2, 5, 32)

    def infer(layer, x):
        with torch.no_grad():
            return layer.cuda()(x.cuda())

    memory = mt.estimate_memory(function(infer), layer, mt.spec("float32[batch, seq, 32]"))
    # The input, its three projections, the attended values and their projection, and perhaps a normed input.
    assert memory.at(batch=1, seq=8192).peak == pytest.approx((7 if options else 6) * 8192 * 32 * 4, rel=0.01)
    np.testing.assert_allclose(memory.program.run(x), layer(x).detach(), atol=1e-5)


@pytest.mark.parametrize(("seq", "copies"), [(1024, 2), (1032, 4)])
def test_with_a_mask_the_fast_path_holds_the_scores(seq, copies):
    def infer(layer, x, padding):
        with torch.inference_mode():
            return layer(x, src_key_padding_mask=padding)

    with fake_mode():
        layer = encoder_layer().cuda()
    memory = mt.estimate_memory(function(infer), layer, mt.spec("float32[1, n, 32]@cuda"), mt.spec("bool[1, n]@cuda"))
    assert memory.at(n=seq).peak == pytest.approx(copies * 4 * seq * seq * 4, rel=0.03)


@pytest.mark.parametrize("need_weights", [False, True])
def test_multi_head_attention_holds_the_scores_only_to_return_them(need_weights):
    def infer(layer, x):
        with torch.inference_mode():
            return layer(x, x, x, need_weights=need_weights)

    with fake_mode():
        layer = nn.MultiheadAttention(32, 4, batch_first=True).eval().cuda()
    peak = mt.estimate_memory(function(infer), layer, mt.spec("float32[1, n, 32]@cuda")).at(n=2048).peak
    assert (peak > 4 * 2048 * 2048 * 4) is need_weights
