"""Small floating-point formats as transformers and vLLM load them: FP8, FBGEMM's FP8, and MXFP4."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...hardware.servers import VLLM
from ..model import TargetError
from .formats import Format, Matrix, Stored, ceil_div, fused_product, low_precision_product
from .method import FUSED_PRODUCTS, Loading, Method, too_old
from .settings import Settings
from .weights import LayerKind, Weight

_MX_BLOCK = 32
_FP8_KERNELS = "FP8 products quantise their input and make no dense weight; the backward pass makes one."


@dataclass(frozen=True)
class Float8(Format):
    """One byte for each weight, and a scale for each block. A side of None spans the whole matrix."""

    block_rows: int | None
    block_columns: int | None
    scale_dtype: torch.dtype = torch.float32
    has_input_scale: bool = False
    dequantizes = False
    expert_chunk_bytes = 1 << 30
    product_dtype = "float8"

    def stored(self, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Stored]:
        blocks = ceil_div(rows, self.block_rows or rows), ceil_div(columns, self.block_columns or columns)
        tensors = {"packed": Stored((rows, columns), torch.float8_e4m3fn), "scale": Stored(blocks, self.scale_dtype)}
        if self.has_input_scale:
            tensors["input_scale"] = Stored((1,), torch.float32)
        return tensors

    def forward(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        return low_precision_product(x, weight, bias, 8, self.block_columns)


@dataclass(frozen=True)
class Mxfp4(Format):
    """Two values in a byte, and a power of two in one byte for each 32 of them."""

    dequantizes: bool
    # A kernel may pad the rows and the columns to multiples of these.
    multiples: tuple[int, int] = (1, _MX_BLOCK)

    def stored(self, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Stored]:
        rows, columns = (ceil_div(size, step) * step for size, step in zip((rows, columns), self.multiples))
        blocks = columns // _MX_BLOCK
        return {
            "packed": Stored((rows, blocks * _MX_BLOCK // 2), torch.uint8),
            "scale": Stored((rows, blocks), torch.uint8),
        }

    def infer(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        return fused_product(x, weight, bias)


def fp8(settings: Settings, loading: Loading) -> Method:
    """Read an FP8 config: blocks as in DeepSeek-V3, or one scale for each tensor if it names no block."""
    settings.choice("fmt", ("e4m3", "e5m2"), "e4m3")
    block = settings.block("weight_block_size")
    has_byte_scales = settings.choice("scale_fmt", ("float", "ue8m0"), "float") == "ue8m0" and block is not None
    block_rows, block_columns = block or (None, None)
    format = Float8(
        block_rows,
        block_columns,
        scale_dtype=torch.uint8 if has_byte_scales else torch.float32,
        has_input_scale=settings.choice("activation_scheme", ("dynamic", "static"), "dynamic") == "static",
    )
    has_fp4_experts = settings.choice("expert_dtype", ("fp8", "fp4"), "fp8") == "fp4"
    skipped = [name for key in ("modules_to_not_convert", "ignored_layers") for name in settings.names(key)]
    is_skipped, embeddings = loading.skipping(skipped), settings.names("modules_to_convert")

    def format_of(weight: Weight) -> Format | None:
        if weight.kind is LayerKind.EMBEDDING and weight.is_named_by(embeddings):
            return Float8(None, None)
        if is_skipped(weight) or (weight.kind is LayerKind.CUSTOM_LINEAR and weight.rows < weight.columns // 8):
            # Such a narrow layer of a class of its own is a router.
            return None
        return Mxfp4(dequantizes=False) if has_fp4_experts and weight.kind is LayerKind.EXPERTS else format

    scales = "blocks of {}x{}".format(*block) if block else "one scale for each tensor"
    method = Method(f"FP8 ({scales})", format_of, [_FP8_KERNELS])
    if loading.in_transformers and not loading.on_gpu:
        return replace(method, expanded_because="its kernels need a GPU")
    return _on_card(method, settings, loading, (8, 9), in_server=(7, 5))


def fbgemm_fp8(settings: Settings, loading: Loading) -> Method:
    """Read an FBGEMM config: one scale for each output. Older cards are refused, and it has no backward pass."""
    if reason := too_old(loading, (8, 0) if loading.in_server else (9, 0)):
        raise TargetError(
            f"{VLLM if loading.in_server else 'transformers'} cannot load fbgemm_fp8 weights here: {reason}"
        )
    format, is_skipped = Float8(1, None), loading.skipping(settings.names("modules_to_not_convert"))
    return Method(
        "FBGEMM's FP8 (one scale for each output)",
        lambda weight: None if is_skipped(weight) else format,
        ["FP8 products quantise their input and make no dense weight."],
        dtype=torch.bfloat16,
        has_backward=False,
    )


def mxfp4(settings: Settings, loading: Loading) -> Method:
    """Read an MXFP4 config. It covers the fused experts, as in gpt-oss, or the linear layers if there are none."""
    is_skipped = loading.skipping(settings.names("modules_to_not_convert"))
    has_experts = any(weight.kind is LayerKind.EXPERTS for weight in loading.weights)

    def format_of(weight: Weight) -> Format | None:
        if (weight.kind is LayerKind.EXPERTS) != has_experts or is_skipped(weight):
            return None
        return _served_experts(weight, loading) if has_experts and loading.in_server else Mxfp4(not has_experts)

    if not has_experts:
        notes = ["With no fused experts, MXFP4 is for the linear layers.", FUSED_PRODUCTS]
    elif loading.in_server:
        notes = ["The experts are padded as the server's kernel for this card needs them."]
    else:
        notes = ["Triton and the kernels package are installed; without them transformers expands MXFP4 weights."]
    return _on_card(Method("MXFP4", format_of, notes, has_backward=False), settings, loading, (7, 5), in_server=(8, 0))


def _served_experts(weight: Weight, loading: Loading) -> Mxfp4:
    """vLLM pads the experts' hidden and inner widths, and least for Triton's kernel on Hopper (oracle/mxfp4.py)."""
    is_hopper = loading.card is not None and loading.card.capability[0] == 9
    hidden, inner = (_MX_BLOCK, 64) if is_hopper else (256, 128)
    return Mxfp4(dequantizes=False, multiples=(hidden, inner) if "down" in weight.attribute else (inner, hidden))


def _on_card(
    method: Method, settings: Settings, loading: Loading, capability: tuple[int, int], in_server: tuple[int, int]
) -> Method:
    """Below its `capability`, transformers expands the weights. Below `in_server`, vLLM refuses them."""
    if loading.in_server:
        if reason := too_old(loading, in_server):
            raise TargetError(f"{VLLM} cannot load {method.title} here: {reason}; --quantize none expands the weights")
        return method
    if settings.flag("dequantize"):
        return replace(method, expanded_because="the config sets dequantize")
    if loading.card is not None:
        return replace(method, expanded_because=too_old(loading, capability))
    major, minor = capability
    note = f"No card was chosen, so the weights stay packed; transformers expands them below sm_{major}{minor}."
    return replace(method, assumptions=[*method.assumptions, note])
