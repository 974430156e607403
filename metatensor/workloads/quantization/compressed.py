"""compressed-tensors: groups of layers, each with a scheme for its weights and its inputs."""

from __future__ import annotations

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from ...symbolic import UndecidedError
from ..model import TargetError
from .formats import Format, Matrix, Stored, ceil_div, fused_product, low_precision_product
from .method import FUSED_PRODUCTS, Loading, Method
from .settings import Settings, regex
from .weights import LayerKind, Weight

_BYTE_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized")
_PACKED_FORMATS = ("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized")
_FORMATS = (*_PACKED_FORMATS, *_BYTE_FORMATS, "mixed-precision", "dense")
_STRATEGIES = ("tensor", "channel", "group", "block", "tensor_group")
_BITS = range(1, 9)


@dataclass(frozen=True)
class Scheme(Format):
    """The tensors that the library's compressors write for one group of layers."""

    format: str
    bits: int
    is_float: bool
    # The rows and the columns that share a scale. None spans the whole matrix.
    block: tuple[int | None, int | None]
    is_symmetric: bool
    has_g_idx: bool
    # None if the inputs are not quantised.
    input_bits: int | None
    input_group_size: int | None
    # The scales and zero points that calibration fixed for the inputs, by name.
    input_tensors: tuple[str, ...]
    dequantizes: bool

    def stored(self, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Stored]:
        scales = ceil_div(rows, self.block[0] or rows), ceil_div(columns, self.block[1] or columns)
        tensors = {"scale": Stored(scales, torch.uint8 if self.format.startswith("mx") else dtype)}
        zero_points = Stored(scales, torch.int8)
        if self.format == "pack-quantized":
            tensors["packed"] = Stored((rows, ceil_div(columns * self.bits, 32)), torch.int32)
            tensors["shape"] = Stored((2,), torch.int64)
            if self.block[0] == 1:
                zero_points = Stored((ceil_div(rows * self.bits, 32), scales[1]), torch.int32)
        elif self.format in _PACKED_FORMATS:
            tensors["packed"] = Stored((rows, ceil_div(columns, 2)), torch.uint8)
        else:
            tensors["packed"] = Stored((rows, columns), torch.float8_e4m3fn if self.is_float else torch.int8)
        if self.format == "nvfp4-pack-quantized":
            tensors["scale"] = Stored(scales, torch.float8_e4m3fn)
            tensors["global_scale"] = Stored((1,), torch.float32)
        if not self.is_symmetric:
            tensors["zero_point"] = zero_points
        if self.has_g_idx:
            tensors["g_idx"] = Stored((columns,), torch.int32)
        input_dtypes = {"input_scale": dtype, "input_zero_point": torch.int8, "input_global_scale": torch.float32}
        return tensors | {name: Stored((1,), input_dtypes[name]) for name in self.input_tensors}

    def forward(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        if self.input_bits is None:
            return super().forward(x, weight, bias)
        return low_precision_product(x, weight, bias, self.input_bits, self.input_group_size)

    def infer(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        return fused_product(x, weight, bias) if self.input_bits is None else self.forward(x, weight, bias)

    @property
    def product_dtype(self) -> str | None:
        if self.input_bits is None:
            return None
        return "float8" if self.is_float else "int8"

    def __str__(self) -> str:
        match self.block:
            case (None, None):
                scales = "per tensor"
            case (1, None):
                scales = "per channel"
            case (1, size):
                scales = f"in groups of {size}"
            case (rows, columns):
                scales = f"in blocks of {rows}x{columns}"
        inputs = f", {self.input_bits}-bit inputs" if self.input_bits else ""
        return f"{'fp' if self.is_float else 'int'}{self.bits} {scales}{inputs}"


def preset(name: str) -> dict[str, object] | None:
    """The group for one of the library's names for a scheme, such as W4A16 or FP8_DYNAMIC."""
    name = name.lower().replace("_", "")
    fp8, fp4 = {"num_bits": 8, "type": "float"}, {"num_bits": 4, "type": "float"}
    nvfp4, mx = fp4 | {"strategy": "tensor_group", "group_size": 16}, {"strategy": "group", "group_size": 32}
    dynamic = {"dynamic": True}
    weights: dict[str, object]
    inputs: dict[str, object] | None
    if found := re.fullmatch(r"w([2-8])a(4|8|16|fp8)(asym)?", "w8a8" if name == "int8" else name):
        bits, input_bits, asymmetric = found.groups()
        is_w8a8 = bits == input_bits == "8"
        scales = {"strategy": "channel"} if is_w8a8 else {"strategy": "group", "group_size": 128}
        weights = {"num_bits": int(bits), "symmetric": not asymmetric, **scales}
        inputs = None if input_bits == "16" else {"num_bits": int(input_bits[-1]), **dynamic}
        if input_bits == "fp8":
            inputs = fp8 | dynamic
        return {"weights": weights, "input_activations": inputs}
    floats: dict[str, tuple[dict[str, object], dict[str, object] | None]] = {
        "fp8": (fp8 | {"strategy": "tensor"}, fp8),
        "fp8dynamic": (fp8 | {"strategy": "channel"}, fp8 | dynamic),
        "fp8block": (fp8 | {"strategy": "block", "block_structure": [128, 128]}, fp8 | dynamic | {"group_size": 128}),
        "nvfp4": (nvfp4, nvfp4 | {"dynamic": "local"}),
        "nvfp4a16": (nvfp4, None),
        "mxfp4": (fp4 | mx, fp4 | mx | dynamic),
        "mxfp4a16": (fp4 | mx, None),
        "mxfp8": (fp8 | mx, fp8 | mx | dynamic),
        "mxfp8a16": (fp8 | mx, None),
    }
    if name not in floats:
        return None
    weights, inputs = floats[name]
    return {"weights": weights, "input_activations": inputs}


def compressed_tensors(settings: Settings, loading: Loading) -> Method:
    """Read a compressed-tensors config. Weights stay packed, as servers keep them, unless transformers runs them."""
    if "config_groups" not in settings and "quantization_config" in settings:
        settings = Settings(settings.values | settings.section("quantization_config").values)
    settings.section("sparsity_config").choice("format", ["dense"], "dense")
    if settings.section("transform_config").values:
        raise UndecidedError("compressed-tensors with a transform_config is not modelled")
    schemes, ignored = _schemes_by_target(settings), settings.names("ignore")

    def format_of(weight: Weight) -> Format | None:
        if any(_rank(target, weight) is not None for target in ignored):
            return None
        ranked = [(rank, target) for target in schemes if (rank := _rank(target, weight)) is not None]
        return schemes[min(ranked)[1]] if ranked else None

    described = "; ".join(dict.fromkeys(str(scheme) for scheme in schemes.values() if scheme)) or "no packed weights"
    notes = [
        "The weights stay packed, as in vLLM; transformers would expand them at the first forward pass.",
        FUSED_PRODUCTS,
    ]
    if "kv_cache_scheme" in settings and not loading.in_server:
        notes.append("The KV cache is not quantised, although the config has a scheme for it; --serve follows that.")
    expanded_because = None
    if settings.flag("dequantize") or not settings.flag("run_compressed", True):
        expanded_because = "the config asks for that"
    elif loading.in_transformers and not _has_fp8_kernels(settings, loading, schemes):
        expanded_because = "it has no kernels for them"
    return Method(f"compressed-tensors ({described})", format_of, notes, expanded_because)


def _has_fp8_kernels(settings: Settings, loading: Loading, schemes: dict[str, Scheme | None]) -> bool:
    is_fp8 = all(scheme is None or (scheme.is_float and scheme.bits == 8) for scheme in schemes.values())
    is_new_card = loading.card is not None and loading.card.capability >= (8, 9)
    return settings.flag("use_optimized_inference") and is_fp8 and is_new_card


def _schemes_by_target(settings: Settings) -> dict[str, Scheme | None]:
    groups, format = settings.section("config_groups"), settings.choice("format", _FORMATS, "mixed-precision")
    if not groups.values and "kv_cache_scheme" not in settings and "sparsity_config" not in settings:
        raise TargetError("a compressed-tensors quantization_config needs config_groups")
    schemes: dict[str, Scheme | None] = {}
    for name, value in groups.values.items():
        if isinstance(value, list):
            if (named := preset(name)) is None:
                raise UndecidedError(f"the compressed-tensors scheme {name!r} is not modelled")
            group = Settings(named | {"targets": value})
        else:
            group = groups.section(name)
        own_format = group.choice("format", _FORMATS, format)
        scheme = _scheme(group, own_format) if "weights" in group and own_format != "dense" else None
        schemes |= dict.fromkeys(group.names("targets"), scheme)
    return schemes


def _scheme(group: Settings, format: str) -> Scheme:
    weights, inputs = group.section("weights"), group.section("input_activations")
    bits, is_float = weights.choice("num_bits", _BITS, 8), weights.choice("type", ("int", "float"), "int") == "float"
    if is_float:
        weights.choice("num_bits", (4, 8), 8)
    block = _block(weights)
    input_bits = inputs.choice("num_bits", (*_BITS, 16), 8) if inputs.values else 16
    if format == "mixed-precision":
        has_byte_inputs = inputs.values.get("type") == "float" or bits == input_bits == 8
        format = _usual_format(bits, is_float, block[1], has_byte_inputs)
    input_tensors = []
    if inputs.values.get("strategy") == "tensor_group" and inputs.values.get("dynamic") is not True:
        input_tensors.append("input_global_scale")
    if inputs.values and not inputs.values.get("dynamic"):
        input_tensors += ["input_scale"] if inputs.flag("symmetric", True) else ["input_scale", "input_zero_point"]
    return Scheme(
        format=format,
        bits=bits,
        is_float=is_float,
        block=block,
        is_symmetric=weights.flag("symmetric", True),
        has_g_idx=weights.values.get("actorder") in (True, "group", "dynamic"),
        input_bits=input_bits if input_bits < 16 else None,
        input_group_size=inputs.group_size("group_size", None),
        input_tensors=tuple(input_tensors),
        dequantizes=input_bits == 16,
    )


def _usual_format(bits: int, is_float: bool, group_size: int | None, has_byte_inputs: bool) -> str:
    """The format that the library picks for a scheme. Kernels for 8-bit inputs take a byte for each weight."""
    if is_float and group_size == 32:
        return "mxfp4-pack-quantized" if bits == 4 else "mxfp8-quantized"
    if is_float and bits == 4:
        return "nvfp4-pack-quantized"
    return "naive-quantized" if is_float or has_byte_inputs else "pack-quantized"


def _block(weights: Settings) -> tuple[int | None, int | None]:
    implied = "group" if "group_size" in weights else "tensor"
    strategy = weights.choice("strategy", _STRATEGIES, implied)
    if strategy == "tensor":
        return None, None
    if strategy == "channel":
        return 1, None
    key = "block_structure" if strategy == "block" else "group_size"
    if key not in weights:
        raise TargetError(f"{weights.where} has the strategy {strategy}, and no {key}")
    if strategy == "block":
        return weights.block(key) or (None, None)
    return 1, weights.group_size(key, None)


def _rank(target: str, weight: Weight) -> int | None:
    """How closely a target names a weight: by its path, by a pattern or by its class. None if it does not."""
    if target.startswith("re:"):
        pattern = regex(target.removeprefix("re:"))
        return 1 if any(pattern.match(name) for name in weight.names) else None
    if target in weight.names:
        return 0
    classes = [base.__name__ for base in type(weight.module).__mro__]
    if weight.kind in (LayerKind.EXPERTS, LayerKind.CONV1D):
        # The checkpoint has linear layers for these.
        classes.append("Linear")
    return 2 if target in classes else None
