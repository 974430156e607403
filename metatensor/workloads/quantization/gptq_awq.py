"""GPTQ and AWQ: integers packed into int32, with a float16 scale and a packed zero point for each group."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...symbolic import UndecidedError
from .formats import Format, Matrix, Stored, ceil_div, fused_product
from .method import FUSED_PRODUCTS, Loading, Method
from .settings import Settings, regex
from .weights import LayerKind, Weight, is_transformers_model

_BITS = (2, 3, 4, 8)


@dataclass(frozen=True)
class GroupedIntegers(Format):
    """GPTQ packs along the inputs and lists each input's group in `g_idx`. AWQ packs along the outputs."""

    bits: int
    # None for one group of all the inputs.
    group_size: int | None
    is_gptq: bool

    def stored(self, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Stored]:
        groups, packed_rows = ceil_div(columns, self.group_size or columns), ceil_div(rows * self.bits, 32)
        shape = (ceil_div(columns * self.bits, 32), rows) if self.is_gptq else (columns, packed_rows)
        tensors = {
            "packed": Stored(shape, torch.int32),
            "scale": Stored((groups, rows), torch.float16),
            "zero_point": Stored((groups, packed_rows), torch.int32),
        }
        if self.is_gptq:
            tensors["g_idx"] = Stored((columns,), torch.int32)
        return tensors

    def compute_dtype(self, input_dtype: torch.dtype) -> torch.dtype:
        return torch.bfloat16 if input_dtype == torch.bfloat16 else torch.float16

    def infer(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        return fused_product(x, weight, bias)

    def __str__(self) -> str:
        groups = f"groups of {self.group_size}" if self.group_size else "one group for each output"
        return f"{'GPTQ' if self.is_gptq else 'AWQ'} ({self.bits} bits, {groups})"


def awq(settings: Settings, loading: Loading) -> Method:
    """Read an AWQ config: AutoAWQ's GEMM layout, for every linear layer that it does not exclude."""
    settings.choice(settings.spelling("version", "format"), ["gemm"], "gemm")
    if settings.values.get("backend") == "llm-awq":
        raise UndecidedError("AWQ in the layout of llm-awq is not modelled")
    bits = settings.choice(settings.spelling("bits", "w_bit"), _BITS, 4)
    group_size = settings.group_size(settings.spelling("group_size", "q_group_size"), 128)
    format = GroupedIntegers(bits, group_size, is_gptq=False)
    is_skipped = loading.skipping(settings.names("modules_to_not_convert"))
    # transformers takes float16 for bfloat16 on a GPU, and no kernel takes float32.
    needs_half = loading.dtype == torch.float32 or (loading.dtype == torch.bfloat16 and loading.on_gpu)
    return Method(
        str(format),
        lambda weight: None if is_skipped(weight) or _is_router(weight) else format,
        [FUSED_PRODUCTS],
        dtype=torch.float16 if needs_half else None,
    )


def gptq(settings: Settings, loading: Loading) -> Method:
    """Read a GPTQ config. It covers the linear layers in the model's blocks, with GPTQModel's `dynamic` rules."""
    settings.choice(settings.spelling("checkpoint_format", "format"), ("gptq", "gptq_v2"), "gptq")
    if settings.flag("is_marlin_format"):
        raise UndecidedError("GPTQ in Marlin's own layout is not modelled")
    format = GroupedIntegers(settings.choice("bits", _BITS), settings.group_size("group_size", 128), is_gptq=True)
    is_skipped = loading.skipping(settings.names("modules_to_not_convert"))
    is_in_block, rules = _block_test(settings, loading), settings.section("dynamic")
    # These lists name the layers of checkpoints, whose experts are numbered.
    chosen = [re.sub(r"experts\.\d+\.", "experts.0.", name) for name in settings.names("modules_in_block_to_quantize")]

    def format_of(weight: Weight) -> Format | None:
        if settings.flag("lm_head") and weight.is_named_by(["lm_head"]):
            return _after_rules(format, rules, weight)
        is_chosen = weight.is_named_by(chosen) if chosen else not _is_router(weight)
        if is_skipped(weight) or not is_in_block(weight) or not is_chosen:
            return None
        return _after_rules(format, rules, weight)

    return Method(
        str(format),
        format_of,
        [FUSED_PRODUCTS],
        dtype=torch.float16 if loading.dtype == torch.float32 else None,
        attributes={"quantization_method": "gptq"},
    )


def _after_rules(format: GroupedIntegers, rules: Settings, weight: Weight) -> Format | None:
    """Apply the first `dynamic` pattern that matches: one after `-:` excludes the layer, others change its format."""
    for key in rules.values:
        pattern = regex(key.removeprefix("-:").removeprefix("+:"))
        if any(pattern.match(name) for name in weight.names):
            if key.startswith("-:"):
                return None
            rule = rules.section(key)
            bits, group_size = rule.choice("bits", _BITS, format.bits), rule.group_size("group_size", format.group_size)
            return replace(format, bits=bits, group_size=group_size)
    return format


def _block_test(settings: Settings, loading: Loading) -> Callable[[Weight], bool]:
    """Make a test for weights inside the model's blocks. Projections around them and a vision tower stay dense."""
    model = loading.model
    if "block_name_to_quantize" in settings:
        return lambda weight: weight.is_named_by([str(settings.values["block_name_to_quantize"])])
    if not is_transformers_model(model):
        return lambda weight: True
    has_towers = hasattr(model.config, "text_config")
    language_model = model.get_decoder() if has_towers else model  # type: ignore[operator]
    blocks = [block for block in language_model.modules() if isinstance(block, torch.nn.ModuleList)]
    inside = {id(module) for block in blocks for module in block.modules()}
    return lambda weight: id(weight.module) in inside


def _is_router(weight: Weight) -> bool:
    """Whether a weight is a gate of experts, which these checkpoints leave dense whatever their config says."""
    name = weight.names[0].rpartition(".")[2]
    is_narrow = weight.rows < weight.columns
    return weight.kind is not LayerKind.EXPERTS and is_narrow and name in ("gate", "router", "shared_expert_gate")
