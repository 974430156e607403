"""bitsandbytes: NF4 and FP4 in blocks, and LLM.int8(). Tensors and scratch follow its CUDA back end in 0.51."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...symbolic import UndecidedError
from ..model import TargetError
from .formats import Format, Matrix, Stored, ceil_div
from .method import Loading, Method
from .settings import Settings, regex
from .weights import LayerKind, Weight, float32_modules, output_layers

# The weights that share a scale, and with double quantisation the scales that share one in turn.
_BLOCK, _NESTED_BLOCK = 64, 256
_STORAGE_DTYPES = ("uint8", "int8", "float16", "bfloat16", "float32", "float64")
# Up to about so many rows, a 4-bit product is one kernel. The real limit depends on the card and on the layer.
_FUSED_ROWS = 64


@dataclass(frozen=True)
class FourBit(Format):
    """NF4 and FP4 differ only in the 16 values of their table."""

    compute: torch.dtype
    is_nested: bool
    # The bytes in an element of `bnb_4bit_quant_storage`. It changes only how the packed values are rounded up.
    word_bytes: int

    def stored(self, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Stored]:
        blocks, words = ceil_div(rows * columns, _BLOCK), ceil_div(rows * columns, 2 * self.word_bytes)
        # Bytes whatever the storage's dtype, so that code which converts the floating-point weights leaves them.
        tensors = {
            "packed": Stored((words, self.word_bytes), torch.uint8),
            "absmax": Stored((blocks,), torch.uint8 if self.is_nested else torch.float32),
            "quant_map": Stored((16,), torch.float32),
        }
        if self.is_nested:
            tensors["nested_absmax"] = Stored((ceil_div(blocks, _NESTED_BLOCK),), torch.float32)
            tensors["nested_quant_map"] = Stored((256,), torch.float32)
            tensors["nested_offset"] = Stored((1,), torch.float32)
        return tensors

    def compute_dtype(self, input_dtype: torch.dtype) -> torch.dtype:
        return self.compute

    def forward(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        # The scales are expanded, and then shifted into a second copy.
        scales = [self._expanded_scales(weight), self._expanded_scales(weight)]
        result = linear(x, weight.dequantized(x.dtype, _FUSED_ROWS), bias)
        del scales
        return result

    def backward(self, gradient: Tensor, weight: Matrix) -> Tensor:
        scales = self._expanded_scales(weight)
        dense = weight.dequantized(weight.dtype)
        del scales
        dense = dense.to(gradient.dtype)
        return gradient @ dense

    def _expanded_scales(self, weight: Matrix) -> Tensor | None:
        if not self.is_nested:
            return None
        rows, columns = weight.shape
        return weight.packed.new_empty(ceil_div(rows * columns, _BLOCK), dtype=torch.float32)


@dataclass(frozen=True)
class Int8(Format):
    """A scale for each row of the weight and of the input, and a product in int32."""

    finds_outliers: bool
    dequantizes = False
    keeps_input = True
    product_dtype = "int8"

    def stored(self, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Stored]:
        return {"packed": Stored((rows, columns), torch.int8), "scale": Stored((rows,), torch.float32)}

    def forward(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        half = x.to(torch.float16)
        quantized = [x.new_empty(x.shape, dtype=torch.int8), x.new_empty(x.shape[:-1], dtype=torch.float32)]
        if self.finds_outliers:
            half.abs().ge(1)
        del half
        sums = x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=torch.int32)
        # The sums are scaled into float16, and from there cast to the input's dtype.
        scaled = None if x.dtype == torch.float16 else sums.new_empty(sums.shape, dtype=torch.float16)
        with torch.autocast(x.device.type, enabled=False):
            result = linear(x, weight.unpacked_in_kernel(x.dtype), bias)
        del quantized, sums, scaled
        return result


def bitsandbytes(settings: Settings, loading: Loading) -> Method:
    """Read a bitsandbytes config. It replaces only `nn.Linear` itself and `Conv1D`, so fused experts stay dense."""
    in_4_bits, in_8_bits = (
        settings.flag(settings.spelling(key, f"_{key}")) for key in ("load_in_4bit", "load_in_8bit")
    )
    if in_4_bits == in_8_bits:
        raise TargetError("a bitsandbytes quantization_config must set one of load_in_4bit and load_in_8bit")
    title, format, kernels = _four_bit(settings) if in_4_bits else _int8(settings)
    # A list of the user's takes the place of the default one.
    has_list = "llm_int8_skip_modules" in settings
    skipped = settings.names("llm_int8_skip_modules") if has_list else output_layers(loading.model)
    skipped += float32_modules(loading.model)
    starts = [regex(rf"(?:{pattern})(?:(?<=\.)|(?=\.|$))") for pattern in skipped]

    def format_of(weight: Weight) -> Format | None:
        # As transformers matches them: a pattern for the start of a path, or the very end of it.
        names = weight.names[:1] if loading.in_transformers else weight.names
        if any(name.endswith(tuple(skipped)) or any(pattern.match(name) for pattern in starts) for name in names):
            return None
        return format if weight.kind in (LayerKind.LINEAR, LayerKind.CONV1D) else None

    notes = [kernels]
    if any(weight.kind is LayerKind.EXPERTS for weight in loading.weights):
        notes.append("transformers gives bitsandbytes no fused experts; --quantize awq or w4a16 packs those too.")

    attributes = {"is_loaded_in_4bit" if in_4_bits else "is_loaded_in_8bit": True}
    return Method(title, format_of, notes, attributes=attributes)


def _four_bit(settings: Settings) -> tuple[str, Format, str]:
    table = settings.choice("bnb_4bit_quant_type", ("nf4", "fp4"), "fp4")
    compute = settings.dtype("bnb_4bit_compute_dtype", torch.float32)
    storage = settings.dtype("bnb_4bit_quant_storage", torch.uint8)
    if compute not in (torch.float16, torch.bfloat16, torch.float32):
        raise TargetError(f"bitsandbytes computes in float16, bfloat16 or float32, not {compute}")
    if str(storage).removeprefix("torch.") not in _STORAGE_DTYPES:
        raise TargetError(f"bitsandbytes cannot store its weights as {storage}")
    is_nested = settings.flag("bnb_4bit_use_double_quant")
    title = f"bitsandbytes {table} ({'with' if is_nested else 'no'} double quantisation)"
    kernels = (
        f"Each 4-bit product dequantises its weight to {str(compute).removeprefix('torch.')}; "
        "for few tokens a fused kernel does without that copy."
    )
    return title, FourBit(compute, is_nested, storage.itemsize), kernels


def _int8(settings: Settings) -> tuple[str, Format, str]:
    if settings.flag("llm_int8_has_fp16_weight"):
        raise UndecidedError("bitsandbytes int8 with llm_int8_has_fp16_weight is not modelled")
    kernels = "Each int8 product has the scratch of bitsandbytes' CUDA kernels, for an input with no outlier columns."
    return "bitsandbytes int8", Int8(finds_outliers=settings.values.get("llm_int8_threshold") != 0), kernels
