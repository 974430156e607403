"""CUDA's choice of kernels on each card. The expected choices follow from the limits in ATen's source."""

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import metatensor as mt
from metatensor.core.devices import as_device
from metatensor.core.dtypes import as_dtype
from metatensor.core.layout import contiguous
from metatensor.hardware import fusion, releases
from metatensor.hardware.attention import Attention, AttentionKernel, attention_kernel, flash_padding
from metatensor.hardware.cards import find_card
from metatensor.torch import function

FLASH, EFFICIENT, MATH = AttentionKernel.FLASH, AttentionKernel.EFFICIENT, AttentionKernel.MATH
CUDNN = AttentionKernel.CUDNN
BATCH, SEQ, PAST = mt.dims("batch seq past")


def layout(*shape, dtype="float16"):
    return contiguous(shape, as_dtype(dtype), as_device("cuda"))


def heads(count=8, length=SEQ, width=64, batch=BATCH, dtype="float16"):
    return layout(batch, count, length, width, dtype=dtype)


MASK = layout(SEQ, SEQ)
ON_AMPERE = {
    "float16": ([heads()] * 3, {}, FLASH),
    "bfloat16": ([heads(dtype="bfloat16")] * 3, {}, FLASH),
    "float32": ([heads(dtype="float32")] * 3, {}, EFFICIENT),
    "float64": ([heads(dtype="float64")] * 3, {}, MATH),
    "mixed dtypes": ([heads(), heads(), heads(dtype="bfloat16")], {}, MATH),
    "a mask": ([heads()] * 3, dict(mask=MASK), EFFICIENT),
    "causal and square": ([heads()] * 3, dict(is_causal=True), FLASH),
    "causal, perhaps not square": ([heads(), heads(length=PAST), heads(length=PAST)], dict(is_causal=True), EFFICIENT),
    "two lengths": ([heads(), heads(length=PAST), heads(length=PAST)], {}, FLASH),
    "the widest for flash": ([heads(width=256)] * 3, {}, FLASH),
    "too wide for flash": ([heads(width=264)] * 3, {}, EFFICIENT),
    "narrower values": ([heads(), heads(), heads(width=32)], {}, EFFICIENT),
    "unaligned values": ([heads(), heads(), heads(width=36)], {}, MATH),
    "unaligned, so padded": ([heads(width=12)] * 3, {}, FLASH),
    "unaligned with a mask": ([heads(width=12)] * 3, dict(mask=MASK), MATH),
    "aligned for float32": ([heads(width=12, dtype="float32")] * 3, {}, EFFICIENT),
    "unaligned for float32": ([heads(width=6, dtype="float32")] * 3, {}, MATH),
    "grouped queries": ([heads(), heads(2), heads(2)], dict(enable_gqa=True), FLASH),
    "grouped queries with a mask": ([heads(), heads(2), heads(2)], dict(enable_gqa=True, mask=MASK), MATH),
    "broadcast heads": ([heads(), heads(1), heads(1)], {}, MATH),
    "a broadcast batch": ([heads(), heads(batch=1), heads(batch=1)], {}, MATH),
    "three axes": ([layout(BATCH, SEQ, 64)] * 3, {}, MATH),
    "gaps in the last axis": (
        [heads(), heads(), heads().replace(strides=(*heads(width=128).strides[:3], 2))],
        {},
        MATH,
    ),
    "a transposed mask": ([heads()] * 3, dict(mask=MASK.replace(strides=MASK.strides[::-1])), MATH),
    "an unaligned start": ([heads().replace(offset=4)] * 3, dict(mask=MASK), MATH),
}


HALF, BRAIN, GROUPED = [heads()] * 3, [heads(dtype="bfloat16")] * 3, [heads(), heads(2), heads(2)]
TRAINS = dict(needs_gradients=True)
BY_CARD = [
    ("v100-16gb", HALF, {}, EFFICIENT),
    ("v100-16gb", BRAIN, {}, MATH),
    ("t4", HALF, dict(is_causal=True), EFFICIENT),
    ("t4", BRAIN, {}, MATH),
    ("t4", GROUPED, dict(enable_gqa=True), MATH),
    ("t4", [heads(width=6, dtype="float32")] * 3, {}, EFFICIENT),
    ("t4", [heads(width=12)] * 3, {}, MATH),
    ("a100-80gb", [heads(width=200)] * 3, TRAINS, FLASH),
    *[(card, [heads(width=200)] * 3, TRAINS, EFFICIENT) for card in ("3090", "4090", "5090")],
    ("4090", [heads(width=200)] * 3, {}, FLASH),
    ("4090", [heads(width=256)] * 3, TRAINS, FLASH),
    ("4090", [heads(width=256)] * 3, dict(TRAINS, dropout_p=0.1), EFFICIENT),
    ("5090", HALF, {}, FLASH),
    *[(card, BRAIN, {}, CUDNN) for card in ("h100", "b200")],
    ("h100", GROUPED, dict(enable_gqa=True, mask=MASK), CUDNN),
    ("h100", [heads(dtype="float32")] * 3, {}, EFFICIENT),
    ("h100", HALF, dict(dropout_p=0.1), FLASH),
    ("h100", HALF, dict(dropout_p=0.125), CUDNN),
    ("h100", HALF, dict(mask=MASK, learns_mask=True), EFFICIENT),
    ("h100", HALF, dict(mask=layout(8, SEQ, SEQ)), EFFICIENT),
    ("h100", [heads(length=1)] * 3, {}, FLASH),
    ("h100", [heads(width=12)] * 3, {}, FLASH),
    ("h100", [heads(width=256)] * 3, {}, CUDNN),
    ("b200", [heads(width=256)] * 3, {}, FLASH),
    ("b200", [heads(width=192), heads(width=192), heads(width=128)], {}, CUDNN),
]


FROM_2_14 = {
    "grouped heads": ("t4", GROUPED, dict(enable_gqa=True), EFFICIENT),
    "grouped heads with a mask": ("a100-80gb", GROUPED, dict(enable_gqa=True, mask=MASK), EFFICIENT),
    "one head of keys": ("a100-80gb", [heads(), heads(1), heads(1)], {}, FLASH),
    "one head of keys only": ("a100-80gb", [heads(), heads(1), heads()], {}, MATH),
    "three axes": ("a100-80gb", [layout(BATCH, SEQ, 64)] * 3, {}, FLASH),
    "three axes and a mask": ("h100", [layout(BATCH, SEQ, 64)] * 3, dict(mask=layout(BATCH, SEQ, SEQ)), CUDNN),
    "five axes": ("a100-80gb", [layout(2, BATCH, 8, SEQ, 64)] * 3, {}, MATH),
}


@pytest.fixture
def release(monkeypatch):
    return lambda *numbers: monkeypatch.setattr(releases, "torch_release", lambda: numbers)


@pytest.mark.parametrize(("card", "operands", "options", "expected"), FROM_2_14.values(), ids=FROM_2_14)
def test_the_kernel_follows_the_release(release, card, operands, options, expected):
    for minor, kernel in (13, MATH), (14, expected):
        release(2, minor)
        assert attention_kernel(Attention(*operands, **options), find_card(card)).kernel is kernel


def test_the_release_is_the_installed_one():
    assert torch.__version__.startswith("{}.{}.".format(*releases.torch_release()))


@pytest.mark.parametrize("is_pytorch", [True, False])
@pytest.mark.parametrize(("shapes", "grouped"), [(("1, 8", "1, 2"), True), (("1, 8", "1, 1"), False), ("88", False)])
def test_2_14_holds_no_scores_where_2_13_does(release, is_pytorch, shapes, grouped):
    def attend(query, key, mask):
        owner = functional if is_pytorch else mt.functional
        return owner.scaled_dot_product_attention(query, key, key, mask, enable_gqa=grouped)

    specs = [*[mt.spec(f"float16[{each}, seq, 64]@cuda") for each in shapes], mt.spec("bool[seq, seq]@cuda")]
    peaks = []
    for minor in 13, 14:
        release(2, minor)
        with mt.gpu("t4"):
            memory = mt.estimate_memory(function(attend) if is_pytorch else attend, *specs)
        assert memory.program.outputs.ndim == specs[0].ndim
        peaks.append(memory.at(seq=4096).peak)
    assert peaks[1] < 8 * 4096**2 * 4 < peaks[0]


@pytest.mark.parametrize(("operands", "options", "expected"), ON_AMPERE.values(), ids=ON_AMPERE)
def test_attention_takes_the_first_kernel_that_fits(release, operands, options, expected):
    """Outside a trace a branch on a size raises, so this also shows that none is taken."""
    release(2, 13)
    assert attention_kernel(Attention(*operands, **options), find_card("a100-80gb")).kernel is expected


@pytest.mark.parametrize(("card", "operands", "options", "expected"), BY_CARD)
def test_the_kernel_follows_the_card(release, card, operands, options, expected):
    release(2, 13)
    assert attention_kernel(Attention(*operands, **options), find_card(card)).kernel is expected


def test_flash_attention_pads_heads_to_a_multiple_of_eight():
    assert [flash_padding(heads(width=width)) for width in (1, 8, 12, 63, 64)] == [7, None, 4, 1, None]


def test_dropout_is_fused_only_where_it_draws():
    assert [fusion.fuses_dropout(p, is_training=True) for p in (0, 0.1, 1)] == [False, True, False]
    assert not fusion.fuses_dropout(0.1, is_training=False)


def test_rms_norm_is_fused_unless_the_weight_has_another_dtype():
    weights = None, layout(8), layout(8, dtype="float32")
    assert [fusion.fuses_rms_norm(layout(SEQ, 8), weight) for weight in weights] == [True, True, False]


def test_softmax_widens_only_float16_to_float32():
    names = "float16", "bfloat16", "float32", "float64"
    fused = [(a, b) for a in names for b in names if fusion.fuses_softmax_cast(layout(8, dtype=a), as_dtype(b))]
    assert fused == [("float16", "float32")] and not fusion.fuses_softmax_cast(layout(8), None)


@pytest.mark.parametrize(
    ("backend", "width", "operator"),
    [
        (SDPBackend.FLASH_ATTENTION, 16, "_scaled_dot_product_flash_attention"),
        (SDPBackend.FLASH_ATTENTION, 12, "_scaled_dot_product_flash_attention"),
        (SDPBackend.EFFICIENT_ATTENTION, 16, "_scaled_dot_product_efficient_attention"),
        (SDPBackend.CUDNN_ATTENTION, 16, "_scaled_dot_product_cudnn_attention"),
        (SDPBackend.MATH, 16, "bmm"),
    ],
)
def test_a_trace_carries_the_choice_out_and_computes_what_the_cpu_does(backend, width, operator):
    def attend(x):
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(x, x, x, is_causal=True)

    program = mt.trace(function(attend), mt.spec(f"float16[batch, 2, seq, {width}]@cuda"))
    assert operator in {node.operator for node in program.nodes}
    x = torch.randn(3, 2, 5, width, generator=torch.Generator().manual_seed(0)).half()
    expected = functional.scaled_dot_product_attention(x.float(), x.float(), x.float(), is_causal=True)
    torch.testing.assert_close(torch.as_tensor(program.run(x.numpy())).float(), expected, atol=1e-2, rtol=1e-2)
