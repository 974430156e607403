"""Code that imports packages of GPU kernels gets an answer where they are missing, or lack their extensions."""

import builtins
import importlib.util
import json
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import transformers as hf
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import metatensor as mt
from metatensor.runtime.missing_packages import PACKAGES
from metatensor.torch import function, train_step
from metatensor.torch.kernels import stand_ins

MISSING = {name for name in PACKAGES if importlib.util.find_spec(name) is None}
pytestmark = pytest.mark.skipif(not PACKAGES - {"triton", "kernels"} <= MISSING, reason="a real package is installed")
FA2, FA3, XFORMERS = map(stand_ins.module, ["flash_attn", "flash_attn_interface", "xformers"])
HEADS, HEAD_BYTES = "bfloat16[batch, seq, 8, 64]@cuda", 4 * 2048 * 8 * 64 * 2


def trained(forward, *specs, card="h100"):
    """The breakdown of a forward and a backward pass."""

    @function
    def step(*inputs):
        leaves = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
        forward(*leaves).sum().backward()

    with mt.gpu(card):
        return mt.estimate_memory(step, *map(mt.spec, specs)).at(batch=4, seq=2048)


def pytorchs(q, k, v):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True).transpose(1, 2)


def packed(attend, *tensors, **options):
    batch, seq = tensors[0].shape[:2]
    offsets = [torch.arange(batch + 1, dtype=torch.int32, device="cuda") * seq] * min(len(tensors), 2)
    return attend(*(x.flatten(0, 1) for x in tensors), *offsets, *[seq] * len(offsets), causal=True, **options)


ATTENTIONS = {
    "2": lambda q, k, v: FA2.flash_attn_func(q, k, v, 0.0, None, True),
    "2 with a cap": lambda q, k, v: FA2.flash_attn_func(q, k, v, causal=True, softcap=30.0),
    "2 varlen": lambda *qkv: packed(FA2.flash_attn_varlen_func, *qkv),
    "3": lambda q, k, v: FA3.flash_attn_func(q, k, v, None, True),
    "3 varlen": lambda *qkv: packed(FA3.flash_attn_varlen_func, *qkv),
    "xformers": lambda *qkv: XFORMERS.ops.memory_efficient_attention(*qkv, XFORMERS.ops.LowerTriangularMask()),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_takes_what_pytorchs_copy_of_the_kernel_does(name):
    ours, theirs = (trained(attend, HEADS, HEADS, HEADS, card="a100-80gb") for attend in (ATTENTIONS[name], pytorchs))
    assert ours.peak == pytest.approx(theirs.peak, rel=0.01) and ours.flops == theirs.flops
    assert ours.seconds == pytest.approx(theirs.seconds, rel=0.15)
    assert any("stands in" in sentence for sentence in ours.assumptions)


@pytest.mark.parametrize(
    ("attend", "specs"),
    [
        (FA2.flash_attn_qkvpacked_func, ["bfloat16[batch, seq, 3, 8, 64]@cuda"]),
        (FA3.flash_attn_qkvpacked_func, ["bfloat16[batch, seq, 3, 8, 64]@cuda"]),
        (FA2.flash_attn_kvpacked_func, [HEADS, "bfloat16[batch, seq, 2, 8, 64]@cuda"]),
        (lambda qkv: packed(FA2.flash_attn_varlen_qkvpacked_func, qkv), ["bfloat16[batch, seq, 3, 8, 64]@cuda"]),
        (lambda *x: packed(FA2.flash_attn_varlen_kvpacked_func, *x), [HEADS, "bfloat16[batch, seq, 2, 8, 64]@cuda"]),
    ],
)
def test_packed_operands_get_one_gradient_without_a_copy(attend, specs):
    assert trained(attend, *specs).peak == pytest.approx(trained(pytorchs, HEADS, HEADS, HEADS).peak, rel=0.01)


def test_a_window_saves_products():
    whole, window = (
        trained(lambda q, size=size: FA3.flash_attn_func(q, q, q, causal=True, window_size=size), HEADS)
        for size in [(-1, -1), (255, 0)]
    )
    assert window.flops * 8 == whole.flops and window.seconds < whole.seconds


@pytest.mark.parametrize("package", [FA2, FA3])
def test_decoding_copies_no_cache(package):
    @function
    def decode(q, cache):
        lengths = torch.zeros(len(q), dtype=torch.int32, device="cuda")
        return package.flash_attn_with_kvcache(q, cache, cache, q, q, cache_seqlens=lengths, causal=True)

    with mt.gpu("h100"):
        memory = mt.estimate_memory(decode, mt.spec("bfloat16[batch, 1, 8, 64]@cuda"), mt.spec(HEADS))
    assert memory.at(batch=4, seq=2048).peak == pytest.approx(HEAD_BYTES, rel=0.01)


def test_padding_is_taken_out_and_put_back():
    @function
    def attend(x, mask):
        rows, indices, offsets, longest, _ = FA2.bert_padding.unpad_input(x, mask)
        attended = FA2.flash_attn_varlen_func(rows, rows, rows, offsets, offsets, longest, longest)
        return FA2.bert_padding.pad_input(attended, indices, *mask.shape)

    with mt.gpu("h100"):
        memory = mt.estimate_memory(attend, mt.spec(HEADS), mt.spec("bool[batch, seq]@cuda"))
    assert memory.at(batch=4, seq=2048).peak == pytest.approx(4 * HEAD_BYTES, rel=0.02)


APEX, LIGER, CUT = map(stand_ins.module, ["apex", "liger_kernel", "cut_cross_entropy"])


def row(x):
    return x.new_ones(x.shape[-1], requires_grad=True)


def labels(x):
    return x.new_zeros(x.shape[:-1], dtype=torch.int64)


# With each, how many tensors of the input's size there are at most: the input's copy is one, and its gradient another.
LAYERS = {
    "flash norm": (lambda x: FA2.layer_norm_fn(x, row(x), row(x)), 3),
    "flash norm with a residual": (lambda x: sum(FA2.rms_norm_fn(x, row(x), None, x, prenorm=True)), 5),
    "flash rotary": (lambda x: FA2.apply_rotary_emb(x, *x.new_ones(2, x.shape[1], 32)), 2),
    "flash loss": (lambda x: FA2.CrossEntropyLoss()(x.flatten(0, 2), labels(x).flatten()), 2),
    "liger norm": (lambda x: LIGER.liger_rms_norm(x, row(x), 1e-6), 2),
    "liger loss": (lambda x: LIGER.LigerCrossEntropyLoss()(x.flatten(0, 2), labels(x).flatten()), 1),
    "apex norm": (lambda x: APEX.FusedRMSNorm(64).to(x)(x), 3),
    "cut loss": (lambda x: CUT.linear_cross_entropy(x, x.new_ones(1024, 64), labels(x), shift=True), 2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_keeps_no_more_than_its_kernel_does(name):
    forward, tensors = LAYERS[name]
    assert tensors * HEAD_BYTES <= trained(forward, HEADS).peak <= (tensors + 0.3) * HEAD_BYTES


@pytest.mark.parametrize(
    ("attend", "spec", "card", "error"),
    [
        (FA3.flash_attn_func, HEADS, "b200", mt.DeviceError),
        (FA2.flash_attn_func, HEADS, "t4", mt.DeviceError),
        (FA2.flash_attn_func, HEADS.replace("bfloat16", "float32"), "h100", mt.DTypeError),
        (FA3.flash_attn_func, HEADS.replace("64", "512"), "h100", mt.ShapeError),
        (FA2.modules.mha.MHA, HEADS, "h100", mt.UndecidedError),
    ],
)
def test_what_cannot_run_or_is_not_modelled_is_refused(attend, spec, card, error):
    with pytest.raises(error):
        trained(lambda q: attend(q, q, q), spec, card=card)


def test_apex_keeps_float32_moments_and_no_temporaries():
    model = torch.nn.Linear(1024, 1024, bias=False, dtype=torch.bfloat16)
    at = mt.estimate_memory(train_step(model, APEX.optimizers.FusedAdam), mt.spec("bfloat16[1, 1024]")).at()
    assert at.peak == pytest.approx((2 + 2 + 4 + 4) << 20, rel=0.01)


def test_liger_changes_a_model_only_within_traces():
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA))
    tokens = torch.randint(100, (2, 5))
    expected = model(tokens).logits
    before = mt.estimate_memory(train_step(model), mt.spec("int64[4, 512]")).at().peak
    LIGER.transformers._apply_liger_kernel_to_instance(model, rope=False)
    assert mt.estimate_memory(train_step(model), mt.spec("int64[4, 512]")).at().peak < before / 4
    assert torch.equal(model(tokens).logits, expected)


LLAMA = {"vocab_size": 2048, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
LLAMA |= {"num_attention_heads": 2}


def answer(cli, source, command="memory"):
    Path("net.py").write_text(textwrap.dedent(source))
    importlib.invalidate_caches()
    sizes = ["--set", "batch=4,seq=2048"] if command == "memory" else []
    result = cli(command, "net.py:net", "--input", HEADS, "--gpu", "h100", *sizes, "--json")
    return result.exit_code, json.loads(result.stdout)


TRITON = """
    import torch, triton, triton.language as tl
    from torch.library import wrap_triton

    DEVICE = triton.runtime.driver.active.get_active_torch_device()

    @triton.autotune([triton.Config({"BLOCK": 64}, num_warps=4)], key=["n"])
    @triton.jit
    def copy(x, y, n, ROW: tl.constexpr, BLOCK: tl.constexpr):
        tl.store(y + tl.arange(0, BLOCK), tl.load(x + tl.arange(0, BLOCK)))

    def net(x):
        y, n = torch.empty_like(x, device=DEVICE), x.numel()
        for kernel in [copy, wrap_triton(copy)] * 10:
            kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, n, triton.next_power_of_2(x.shape[1]))
        return y
"""


def test_a_launch_takes_the_time_of_a_copy_and_pins_no_size(cli):
    _, launched = answer(cli, TRITON)
    _, copied = answer(cli, "import torch\ndef net(x):\n y = torch.empty_like(x)\n for _ in range(20): y.copy_(x)")
    assert launched["peak"] == 2 * HEAD_BYTES and launched["seconds"] == pytest.approx(copied["seconds"], rel=0.01)
    status, report = answer(cli, TRITON, "check")
    assert (status, report["constraints"]) == (0, [])


GUARDED = """
    import torch
    try:
        from flash_attn import flash_attn_func as attend
    except ImportError:
        attend = lambda q, k, v: q + k + v
    def net(x):
        return attend(x, x, x)
"""


def test_a_fallback_is_taken_unless_the_package_is_said_to_be_there(cli, monkeypatch):
    _, found = answer(cli, GUARDED)
    assert found["flops"] == 0 and "METATENSOR_INSTALLED=flash_attn" in str(found["assumptions"])
    monkeypatch.setenv("METATENSOR_INSTALLED", "apex,flash_attn")
    _, found = answer(cli, GUARDED)
    assert found["flops"] > 0 and "flash-attn allocates" in str(found["assumptions"])


def test_other_code_does_not_see_a_stand_in(cli):
    original = builtins.__import__
    source = """
        import importlib.util, torch
        import xformers.ops as xops
        from kernels import get_kernel
        def net(x):
            from flash_attn.bert_padding import pad_input
            assert not importlib.util.find_spec("xformers") and not importlib.util.find_spec("flash_attn")
            attend = get_kernel("kernels-community/flash-attn3").flash_attn_interface.flash_attn_func
            return attend(xops.memory_efficient_attention(x, x, x), x, x)
    """
    assert answer(cli, source)[0] == 0
    assert builtins.__import__ is original and not MISSING & sys.modules.keys()


@pytest.mark.parametrize("failure", ["import flash_attn_2_cuda", "raise RuntimeError('Found no NVIDIA driver')"])
def test_a_package_without_its_extension_keeps_its_other_code(cli, failure):
    Path("flash_attn").mkdir()
    Path("flash_attn/__init__.py").write_text("from flash_attn.flash_attn_interface import flash_attn_func\nOWN = 2\n")
    Path("flash_attn/flash_attn_interface.py").write_text(failure)
    source = "import torch\nfrom flash_attn import OWN, flash_attn_func\nnet = lambda x: flash_attn_func(x, x, x) * OWN"
    try:
        status, found = answer(cli, source)
    finally:
        sys.modules.pop("flash_attn", None)
    assert status == 0 and found["flops"] > 0


def test_the_errors_of_a_users_own_modules_of_such_names_stay(cli):
    Path("apex.py").write_text("import not_there\n")
    for module, missing in ("apex", "not_there"), ("kernels", "kernels"):
        Path("net.py").write_text(f"from {module} import net\n")
        importlib.invalidate_caches()
        assert f"'{missing}'" in cli("check", "net.py:net", "--input", HEADS).output.partition("Error: ")[2]
