"""Liger-Kernel where it is not installed: its layers and losses, and its changes to transformers' models.

What each allocates, and which models it knows, is as in release 0.8.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .... import transformers_private
from ....runtime.patching import interceptor, is_interceptor
from ....tracing.dispatch import current
from ..chunked_loss import LossOptions, chunked_cross_entropy, soft_cap
from ..fused_loss import DeferredLogits, FusingHeads, Head
from ..launches import stand_in_for
from ..layers import Norm, gated, reduced, rotated, row_losses
from .triton import next_power_of_2

_PACKAGE = "Liger-Kernel"
_WITH_ALL_KERNELS = (
    "exaone4 falcon_h1 gemma gemma2 gemma3 gemma3_text hunyuan_v1_dense hunyuan_v1_moe internvl llama llama4 "
    "llama4_text llava ministral mistral mixtral mllama nemotron olmo2 olmo3 paligemma phi3 qwen2 qwen2_5_vl "
    "qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_vl_moe smollm3 smolvlm"
)
_WITHOUT_ROPE = "deepseek_v2 deepseek_v3 gemma4 gemma4_text glm4 glm4v glm4v_moe qwen3_next"
# The types of models that it changes, each with the kernels that are off unless they are asked for.
_MODELS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_WITH_ALL_KERNELS.split(), ()),
    **dict.fromkeys(_WITHOUT_ROPE.split(), ("rope",)),
    **dict.fromkeys(["gpt_oss", "qwen3_vl"], ("swiglu",)),
    "deepseek_v4": ("rope", "swiglu"),
    "granite": ("fused_linear_cross_entropy",),
}


def _count_chunks(rows: Any, classes: int, features: int) -> int | None:
    """Its chunks have a power of two of rows. For a free number of rows, the fused loss's own count is taken."""
    if not isinstance(rows, int) or not rows:
        return None
    size: int = next_power_of_2(-(-rows // -(-classes // features)))
    return -(-rows // size)


# ---- Layers


def rms_norm(X: Tensor, W: Tensor | None, *_: object, in_place: bool = True, **__: object) -> Tensor:
    stand_in_for(_PACKAGE)
    return Norm(is_rms=True, reuses_gradient=in_place)(X, W)[0]


def layer_norm(X: Tensor, W: Tensor, B: Tensor | None, *_: object, **__: object) -> Tensor:
    stand_in_for(_PACKAGE)
    return Norm()(X, W, B)[0]


def gate(a: Tensor, b: Tensor, *_: object) -> Tensor:
    stand_in_for(_PACKAGE)
    return gated(a, b)


def rotary_pos_emb(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
    """It rotates in place, once the heads of each position lie together."""
    stand_in_for(_PACKAGE)
    q, k = (rotated(heads.transpose(1, 2).contiguous(), cos, sin, in_place=True).transpose(1, 2) for heads in (q, k))
    return q, k


class LigerRMSNorm(nn.Module):
    def __init__(self, hidden_size: int, eps: float = 1e-6, *_: object, **options: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden_size)) if options.get("elementwise_affine", True) else None
        self.variance_epsilon, self.in_place = eps, options.get("in_place", True)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states, self.weight, in_place=self.in_place)


class LigerLayerNorm(nn.Module):
    def __init__(self, hidden_size: int, eps: float = 1e-6, *_: object, **__: object) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(hidden_size)), nn.Parameter(torch.zeros(hidden_size))

    def forward(self, hidden_states: Tensor) -> Tensor:
        return layer_norm(hidden_states, self.weight, self.bias)


class LigerSwiGLUMLP(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Any:
        return self.down_proj(gate(self.gate_proj(x), self.up_proj(x)))


# ---- Losses


def cross_entropy(
    input: Tensor, target: Tensor, *_: object, ignore_index: int = -100, reduction: str = "mean", **__: object
) -> Tensor:
    stand_in_for(_PACKAGE)
    return reduced(row_losses(input, target, in_place=True), target, reduction, ignore_index)


def fused_linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ce_weight: Tensor | None = None,
    ignore_index: int = -100,
    lse_square_scale: float = 0.0,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    softcap: float | None = None,
    *_: object,
    **__: object,
) -> Tensor:
    stand_in_for(_PACKAGE)
    current().memory.lacks_values = "it calls a stand-in for Liger's fused loss"
    chunks = _count_chunks(input.shape[0], *weight.shape)
    options = LossOptions(ce_weight, ignore_index, reduction, label_smoothing, soft_cap(softcap), chunks)
    return chunked_cross_entropy(input, weight, bias, target, options)


class LigerCrossEntropyLoss(nn.Module):
    def __init__(self, *_: object, **options: Any) -> None:
        super().__init__()
        self.options = options

    def forward(self, _input: Tensor, target: Tensor) -> Any:
        return self._with_metrics(cross_entropy(_input, target, **self.options), target)

    def _with_metrics(self, loss: Tensor, target: Tensor) -> Any:
        if not any(value for name, value in self.options.items() if name.startswith("return_")):
            return loss
        return SimpleNamespace(loss=loss, z_loss=loss.detach(), token_accuracy=loss.detach(), predicted_tokens=target)


class LigerFusedLinearCrossEntropyLoss(LigerCrossEntropyLoss):
    def forward(self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None) -> Any:  # type: ignore[override]
        return self._with_metrics(fused_linear_cross_entropy(_input, lin_weight, target, bias, **self.options), target)


# ---- Changes to transformers' models. Each function here is a patch of a `forward`.


def _norm_forward(original: Callable[..., Any], norm: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    weight = getattr(norm, "weight", None)
    if args or kwargs or weight is None:
        return original(norm, input, *args, **kwargs)
    return rms_norm(input, weight)


def _mlp_forward(original: Callable[..., Any], mlp: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not (args or kwargs) and hasattr(mlp, "gate_proj") and hasattr(mlp, "up_proj"):
        return LigerSwiGLUMLP.forward(mlp, input)
    if not (args or kwargs) and callable(getattr(mlp, "gate_up_proj", None)):
        return mlp.down_proj(gate(*mlp.gate_up_proj(input).chunk(2, -1)))
    return original(mlp, input, *args, **kwargs)


def _fused_forward(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """In training the loss is fused, and the output has no logits."""
    has_labels = any(kwargs.get(name) is not None for name in ("labels", "shift_labels"))
    skips = kwargs.pop("skip_logits", None)
    if not (model.training and has_labels if skips is None else skips):
        return original(model, *args, **kwargs)
    stand_in_for(_PACKAGE)
    with FusingHeads([Head(*model.get_output_embeddings().weight.shape)], _count_chunks):
        output = original(model, *args, **kwargs)
    if isinstance(output, tuple):
        return tuple(None if isinstance(part, DeferredLogits) else part for part in output)
    return type(output)(**{name: part for name, part in output.items() if not isinstance(part, DeferredLogits)})


def _is_traced() -> bool:
    return current().decider.records


def _patch_for(kind: type, kernels: Mapping[str, Any]) -> Callable[..., Any] | None:
    """Liger knows transformers' classes by their names, and so does this."""
    name = kind.__name__
    if name.endswith("RMSNorm") and kernels.get("rms_norm", True):
        return _norm_forward
    if name.endswith("MLP") and kernels.get("swiglu", True) and kernels.get("geglu", True):
        return _mlp_forward
    if name.endswith(("ForCausalLM", "ForConditionalGeneration")) and kernels.get("fused_linear_cross_entropy", True):
        return _fused_forward
    return None


@cache
def _subclass(kind: Any, patch: Callable[..., Any]) -> type:
    forward = interceptor(patch, kind.forward, _is_traced)
    return type(kind.__name__, (kind,), {"forward": forward, "__module__": kind.__module__})


def _apply(model_type: str, model: nn.Module | None = None, **asked: Any) -> None:
    """Change one model, or else the classes of a type of model. Outside a trace they act as ever."""
    if model_type not in _MODELS:
        return
    kernels = dict.fromkeys(_MODELS[model_type], False) | asked
    home: Any = _modeling_module(model_type) if model is None else sys.modules[type(model).__module__]
    rotate = getattr(home, "apply_rotary_pos_emb", None)
    if kernels.get("rope", True) and rotate is not None and not is_interceptor(rotate):
        home.apply_rotary_pos_emb = interceptor(lambda _, *args, **kw: rotary_pos_emb(*args, **kw), rotate, _is_traced)
    if model is not None:
        for module in model.modules():
            kind: Any = type(module)
            if (patch := _patch_for(kind, kernels)) and not is_interceptor(kind.forward):
                module.__class__ = _subclass(kind, patch)
        return
    for kind in vars(home).values():
        is_layer = isinstance(kind, type) and issubclass(kind, nn.Module) and kind.__module__ == home.__name__
        if is_layer and (patch := _patch_for(kind, kernels)) and not is_interceptor(kind.forward):
            kind.forward = interceptor(patch, kind.forward, _is_traced)


def _modeling_module(model_type: str) -> ModuleType:
    name = model_type.removesuffix("_text")
    return import_module(f"transformers.models.{name}.modeling_{name}")


def _apply_to_instance(model: Any, **kernels: Any) -> None:
    _apply(getattr(getattr(model, "config", None), "model_type", ""), model, **kernels)


def _built_by(method: str, *args: Any, **kwargs: Any) -> Any:
    """Build a model with a method of `AutoModelForCausalLM`, and change it."""
    names = "rope", "cross_entropy", "fused_linear_cross_entropy", "rms_norm", "layer_norm", "swiglu", "geglu"
    kernels = {name: kwargs.pop(name) for name in names if name in kwargs}
    model = getattr(import_module("transformers").AutoModelForCausalLM, method)(*args, **kwargs)
    _apply_to_instance(model, **kernels)
    return model


_CLASSES = LigerRMSNorm, LigerLayerNorm, LigerSwiGLUMLP, LigerCrossEntropyLoss, LigerFusedLinearCrossEntropyLoss
_FUNCTIONS = {"RMSNorm": rms_norm, "LayerNorm": layer_norm, "SiLUMul": gate, "GELUMul": gate, "Rope": rotary_pos_emb}
EXPORTS = {
    **{kind.__name__: kind for kind in _CLASSES},
    "LigerGEGLUMLP": LigerSwiGLUMLP,
    **{f"Liger{name}Function": SimpleNamespace(apply=function) for name, function in _FUNCTIONS.items()},
    "LigerFusedLinearCrossEntropyFunction": SimpleNamespace(
        apply=lambda *args: (fused_linear_cross_entropy(*args), None, None, None)
    ),
    "liger_rms_norm": rms_norm,
    "liger_layer_norm": layer_norm,
    **dict.fromkeys(["liger_swiglu", "liger_geglu"], gate),
    **dict.fromkeys(["liger_rotary_pos_emb", "liger_rope"], rotary_pos_emb),
    "liger_cross_entropy": cross_entropy,
    "liger_fused_linear_cross_entropy": fused_linear_cross_entropy,
    **{f"apply_liger_kernel_to_{model_type}": partial(_apply, model_type) for model_type in _MODELS},
    "_apply_liger_kernel": _apply,
    transformers_private.APPLY_LIGER: _apply_to_instance,
    "AutoLigerKernelForCausalLM": SimpleNamespace(
        from_pretrained=partial(_built_by, "from_pretrained"), from_config=partial(_built_by, "from_config")
    ),
}
