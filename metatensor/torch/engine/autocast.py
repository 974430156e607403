"""CUDA's autocast, for tensors on a modelled GPU.

PyTorch's own acts on a dispatch key that only real CUDA tensors have. The CPU's autocast needs no model.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from enum import Enum, auto
from functools import partial
from typing import Any, TypeGuard

import torch

from ...torch_private import RELEASE, is_view, tree_leaves, tree_map
from .conversion import is_on_modelled_gpu
from .trace_state import CachedCast, trace_state


class Policy(Enum):
    """What autocast does to the floating-point operands of an operator."""

    # Cast them to autocast's dtype, such as float16.
    LOWER = auto()
    # Cast them to float32.
    FLOAT32 = auto()
    # The same, and cast the result back to the first one's dtype.
    FLOAT32_INSIDE = auto()
    # Leave them, and ask for a float32 result unless the call names a dtype.
    FLOAT32_RESULT = auto()
    # Cast them to float32 if one of them is, and otherwise as `LOWER` does.
    WIDEST = auto()
    # Raise an error.
    REFUSED = auto()


# From ATen/autocast_mode.h of PyTorch 2.13.
_LOWER = (
    "_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input conv_transpose3d.input "
    "convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul "
    "linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention"
)
_FLOAT32 = (
    "acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar "
    "pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm group_norm frobenius_norm.dim "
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
_TORCHVISION = "roi_align roi_pool ps_roi_align ps_roi_pool deform_conv2d"
POLICIES: dict[str, Policy] = {
    **dict.fromkeys(_LOWER.split(), Policy.LOWER),
    **dict.fromkeys(_FLOAT32.split(), Policy.FLOAT32),
    **({"rms_norm": Policy.FLOAT32} if RELEASE >= (2, 12) else {}),
    **dict.fromkeys(_FLOAT32_RESULT.split(), Policy.FLOAT32_RESULT),
    **dict.fromkeys(_WIDEST.split(), Policy.WIDEST),
    **{f"torchvision::{stem}": Policy.FLOAT32_INSIDE for stem in _TORCHVISION.split()},
    "binary_cross_entropy": Policy.REFUSED,
}

# Whether a call is under way whose operands have been cast.
has_cast: ContextVar[bool] = ContextVar("metatensor_has_cast", default=False)


def call_with_autocast(name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call `function` as CUDA's autocast calls the operator `name`."""
    policy = POLICIES[name]
    eligible = [each for each in tree_leaves((args, kwargs)) if _is_eligible(each)]
    if policy is Policy.REFUSED and eligible:
        raise RuntimeError("binary_cross_entropy is not safe under CUDA's autocast; use the form with logits")
    if policy is Policy.FLOAT32_RESULT:
        names_a_dtype = kwargs.get("dtype") is not None or isinstance(args[-1], torch.dtype)
        if _is_eligible(args[0]) and not names_a_dtype:
            kwargs = {**kwargs, "dtype": torch.float32}
    else:
        args, kwargs = tree_map(partial(_cast, _operand_dtype(policy, eligible)), (args, kwargs))
    # The parts of a composite are not cast again.
    torch.set_autocast_enabled("cuda", False)
    token = has_cast.set(True)
    try:
        result = function(*args, **kwargs)
        if policy is Policy.FLOAT32_INSIDE and eligible:
            return tree_map(partial(_cast, eligible[0].dtype), result)
        return result
    finally:
        has_cast.reset(token)
        torch.set_autocast_enabled("cuda", True)


def _is_eligible(item: object) -> TypeGuard[torch.Tensor]:
    return is_on_modelled_gpu(item) and item.is_floating_point() and item.dtype != torch.float64


def _operand_dtype(policy: Policy, operands: Sequence[torch.Tensor]) -> torch.dtype:
    if policy in (Policy.FLOAT32, Policy.FLOAT32_INSIDE):
        return torch.float32
    if policy is Policy.WIDEST and any(each.dtype == torch.float32 for each in operands):
        return torch.float32
    return torch.get_autocast_dtype("cuda")


def _cast(dtype: torch.dtype, item: object) -> object:
    """A weight's cast is kept to the end of the outermost autocast block, which costs memory."""
    if not _is_eligible(item) or item.dtype == dtype:
        return item
    is_weight = item.dtype == torch.float32 and item.requires_grad and item.is_leaf and not is_view(item)
    if not (is_weight and torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()):
        return item.to(dtype)
    cache = trace_state().autocast_cache
    if id(item) not in cache:
        # A later use may need gradients even if this one does not.
        with torch.enable_grad():
            cache[id(item)] = CachedCast(weight=item, cast=item.to(dtype))
    return cache[id(item)].cast
