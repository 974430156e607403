"""What PyTorch does differently on CUDA: autocast, fused dropout and norms, and the choice of attention kernel.

PyTorch's C++ sees a modelled GPU as the meta device, so these stand in at that device's autograd key.
Other tensors pass through unchanged.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from ..core.checks import known
from ..core.dispatch import current
from .overrides import COMPOSITE, decomposition, overload_named, overridden_names
from .symbols import term_of

aten = torch.ops.aten
# From ATen/autocast_mode.h of PyTorch 2.13.
_LOWER = (
    "_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input conv_transpose3d.input "
    "convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul "
    "linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention"
)
_FLOAT32 = (
    "acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar "
    "pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm.dim "
    "nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d "
    "hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss "
    "multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits "
    "dist pdist cdist renorm logsumexp upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d "
    "_upsample_nearest_exact2d upsample_nearest3d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d "
    "_upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d "
    "_upsample_bicubic2d_aa norm.Scalar norm.ScalarOpt_dim"
)
_FLOAT32_RESULT = (
    "prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm linalg_matrix_norm "
    "linalg_matrix_norm.str_ord sum sum.dim_IntList"
)
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"
POLICIES = {
    name: policy
    for policy, names in {
        "lower": _LOWER,
        "float32": _FLOAT32,
        "result": _FLOAT32_RESULT,
        "widest": _WIDEST,
        "refused": "binary_cross_entropy",
    }.items()
    for name in names.split()
}
_installing = threading.Lock()
_libraries: list[torch.library.Library] = []


def is_modelled(item: Any) -> bool:
    return hasattr(item, "_handle") and item.is_cuda


def _is_eligible(item: Any) -> bool:
    return is_modelled(item) and item.is_floating_point() and item.dtype != torch.float64


def _cast(item: Any, dtype: torch.dtype) -> Any:
    if not _is_eligible(item) or item.dtype == dtype:
        return item
    is_weight = item.dtype == torch.float32 and item.requires_grad and item.is_leaf and not item._is_view()
    if not (is_weight and torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()):
        return item.to(dtype)
    casts = current().autocast_cache
    if id(item) not in casts:
        with torch.enable_grad():
            casts[id(item)] = item, item.to(dtype)
    return casts[id(item)][1]


def autocast(name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `function` as CUDA's autocast calls the operator `name`."""
    policy, eligible = POLICIES[name], [each for each in tree_leaves((args, kwargs)) if _is_eligible(each)]
    if policy == "refused" and eligible:
        raise RuntimeError("binary_cross_entropy is not safe under CUDA's autocast; use the form with logits")
    if policy == "result":
        if _is_eligible(args[0]) and kwargs.get("dtype") is None and not isinstance(args[-1], torch.dtype):
            kwargs = {**kwargs, "dtype": torch.float32}
    else:
        is_wide = policy == "float32" or (policy == "widest" and any(each.dtype == torch.float32 for each in eligible))
        dtype = torch.float32 if is_wide else torch.get_autocast_dtype("cuda")
        args, kwargs = tree_map(lambda item: _cast(item, dtype), (args, kwargs))
    torch.set_autocast_enabled("cuda", False)
    try:
        return function(*args, **kwargs)
    finally:
        torch.set_autocast_enabled("cuda", True)


def _dropout(input: Any, p: float, train: bool) -> Any:
    return aten.native_dropout(input, p, train)[0] if train and 0 < p < 1 else NotImplemented


def _rms_norm(input: Any, shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    if weight is not None and weight.dtype != input.dtype:
        return NotImplemented
    # The meta device has no kernel for this operator, so a plain call would take it apart.
    fused = partial(aten._fused_rms_norm.default._op_dk, torch._C.DispatchKey.Autograd)
    return fused(input, [int(size) for size in shape], weight, eps)[0]


def _softmax(kernel: Any) -> Callable[..., Any]:
    def softmax(input: Any, dim: int, dtype: torch.dtype | None = None) -> Any:
        return kernel(input, dim, True) if (input.dtype, dtype) == (torch.float16, torch.float32) else NotImplemented

    return softmax


def _same(left: Any, right: Any) -> bool:
    return known(term_of(left == right))


def _attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Flash attention, else the memory-efficient kernel, else matrix products: the order on Ampere and Ada."""
    operands, switches = (query, key, value), torch.backends.cuda
    if not all(
        each.ndim == 4
        and each.dtype == query.dtype
        and _same(each.stride(-1), 1)
        and _same(each.shape[0], query.shape[0])
        for each in operands
    ):
        return NotImplemented
    width, has_own_heads = query.shape[-1], _same(query.shape[1], key.shape[1])
    is_half = query.dtype in (torch.float16, torch.bfloat16)
    suits_flash = (
        is_half and mask is None and _same(width, value.shape[-1]) and width <= 256 and (has_own_heads or enable_gqa)
    )
    if switches.flash_sdp_enabled() and suits_flash and (not is_causal or _same(query.shape[2], key.shape[2])):
        padded = [each if width % 8 == 0 else aten.constant_pad_nd(each, [0, -width % 8]) for each in operands]
        result = aten._scaled_dot_product_flash_attention(
            *padded, dropout_p, is_causal, scale=width**-0.5 if scale is None else scale
        )[0]
        return result if width % 8 == 0 else result[..., :width]
    alignment = 8 if is_half else 4
    is_aligned = width % alignment == 0 and value.shape[-1] % alignment == 0
    if not (
        switches.mem_efficient_sdp_enabled()
        and (is_half or query.dtype == torch.float32)
        and has_own_heads
        and is_aligned
    ):
        return NotImplemented
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.where(mask, query.new_zeros(()), -torch.inf)
        mask = mask.expand(*query.shape[:3], key.shape[2])
    keeps_sums = torch.is_grad_enabled() and any(each.requires_grad for each in operands)
    return aten._scaled_dot_product_efficient_attention(*operands, mask, keeps_sums, dropout_p, is_causal, scale=scale)[
        0
    ]


COMPOSITES: dict[str, Callable[..., Any]] = {
    "dropout": _dropout,
    "rms_norm": _rms_norm,
    "softmax.int": _softmax(aten._softmax),
    "log_softmax.int": _softmax(aten._log_softmax),
    "scaled_dot_product_attention": _attention,
}


def on_cuda(name: str, otherwise: Callable[..., Any]) -> Callable[..., Any]:
    """The operator as it runs on a modelled GPU, and `otherwise` for other tensors."""

    def choose(*args: Any, **kwargs: Any) -> Any:
        result = COMPOSITES[name](*args, **kwargs) if name in COMPOSITES and is_modelled(args[0]) else NotImplemented
        return otherwise(*args, **kwargs) if result is NotImplemented else result

    def run(*args: Any, **kwargs: Any) -> Any:
        if name in POLICIES and torch.is_autocast_enabled("cuda"):
            return autocast(name, choose, args, kwargs)
        return choose(*args, **kwargs)

    return run if name in POLICIES or name in COMPOSITES else otherwise


def install() -> None:
    """Once, when the first tensor on a modelled GPU is made."""
    with _installing, warnings.catch_warnings():
        if not _libraries:
            warnings.simplefilter("ignore")
            _libraries.append(library := torch.library.Library("aten", "IMPL"))
            for name in {*POLICIES, *COMPOSITES, *overridden_names()}:
                overload = overload_named(name)
                is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), COMPOSITE)
                usual = (
                    decomposition(name, overload)
                    if is_composite
                    else partial(overload._op_dk, torch._C.DispatchKey.Autograd)
                )
                library.m.impl(name, "AutogradMeta", on_cuda(name, usual), False)  # type: ignore[union-attr]
