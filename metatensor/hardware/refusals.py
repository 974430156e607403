"""What CUDA's kernels refuse although the CPU's take it. None of it was run on a card.

The dtypes are those that PyTorch's OpInfo lists for the CPU and not for CUDA, and the kernels that its CUDA library of
2.14.1 holds. Deterministic mode follows the documentation of `torch.use_deterministic_algorithms`, where that library
also has the alert. The limits are the checks in ATen's CUDA sources. A case that cuDNN may take over is left out.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ..core.checks import known, require
from ..core.dtypes import BOOLS, COMPLEXES, FLOATS, HALVES, INTS, DType, bfloat16, complex32, float16, uint8
from ..core.kernels import REDUCE_NONE
from ..core.layout import Layout
from ..core.tape import Call
from ..core.trees import layouts_in
from ..runtime.errors import ArgumentError, UnsupportedDTypeError
from ..symbolic import Size, bounds

_INT_MAX = 2**31 - 1
# A length is a power of two if it divides this. Longer signals in float16 are beyond cuFFT.
_LONGEST_HALF_SIGNAL = 2**32


def _always() -> bool:
    return True


class MissingKernels(NamedTuple):
    """The dtypes that an operator lacks on CUDA, what to do about it, and in which of its calls."""

    dtypes: Collection[DType]
    advice: str = "convert the operands to float32"
    applies: Callable[..., bool] = _always


_PRODUCTS = ("mm", "bmm", "mv", "dot", "vdot", "addmm", "addmv", "addbmm", "baddbmm", "_trilinear")
_POOLS = ("avg_pool2d", "avg_pool3d", "max_pool2d_with_indices", "max_pool3d_with_indices")
_RESAMPLINGS = ("upsample_bilinear2d", "upsample_bicubic2d", "_upsample_bilinear2d_aa")

# The keys of all tables are operators' stems. Their functions are given the arguments that their parameters name.
MISSING_KERNELS = {
    "_amp_foreach_non_finite_check_and_unscale": MissingKernels(
        {bfloat16, *COMPLEXES}, "GradScaler, which fp16 training uses, needs the trained weights in float32"
    ),
    **dict.fromkeys((*_PRODUCTS, *_POOLS), MissingKernels(INTS)),
    **dict.fromkeys(_RESAMPLINGS, MissingKernels({uint8})),
    **dict.fromkeys(("igamma", "igammac", "histc"), MissingKernels(HALVES)),
    "histogram": MissingKernels(FLOATS, "use histc, or move the tensor to the CPU"),
    "scatter_reduce": MissingKernels(BOOLS, applies=lambda reduce: reduce in ("prod", "amin", "amax")),
}

_NONDETERMINISTIC_GRADIENTS = (
    *("avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "adaptive_max_pool2d"),
    *("fractional_max_pool2d", "fractional_max_pool3d", "reflection_pad1d", "reflection_pad3d", "grid_sampler_3d"),
    *("upsample_linear1d", "upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
)
# The operators that have no deterministic kernel, and in which of their calls.
NONDETERMINISTIC: dict[str, Callable[..., bool]] = {
    **{f"{stem}_backward": _always for stem in _NONDETERMINISTIC_GRADIENTS},
    "max_unpool2d": _always,
    "max_unpool3d": _always,
    # cuDNN takes the bilinear case with zeros outside and aligned corners.
    "grid_sampler_2d_backward": lambda interpolation, padding, align_corners: (
        (interpolation, padding, align_corners) != (0, 0, True)
    ),
    "nll_loss2d_forward": lambda reduction: reduction != REDUCE_NONE,
    "histc": lambda input: input.dtype.is_inexact,
    "bincount": lambda weights: weights is not None,
    "median": lambda result: not isinstance(result, Layout),
    "scatter_reduce": lambda reduce: reduce == "prod",
}

# What a kernel counts in 32 bits, and how many of those a call has.
COUNTED_IN_32_BITS: dict[str, tuple[str, Callable[..., Size]]] = {
    "sort": ("elements along the sorted axis", lambda input, dim: input.shape[dim] if input.ndim else 1),
    "reflection_pad2d": ("elements in the input", lambda input: input.numel),
    "upsample_nearest1d": ("elements in the result", lambda result: result.numel),
}

# The lengths of the signals that cuFFT transforms.
_SIGNALS: dict[str, Callable[..., Sequence[Size]]] = {
    "_fft_c2c": lambda input, dim: [input.shape[axis] for axis in dim],
    "_fft_r2c": lambda input, dim: [input.shape[axis] for axis in dim],
    "_fft_c2r": lambda result, dim: [result.shape[axis] for axis in dim],
}
_LISTED = frozenset([*MISSING_KERNELS, *NONDETERMINISTIC, *COUNTED_IN_32_BITS, *_SIGNALS])


def require_cuda_kernel(call: Call, is_deterministic: bool) -> bool:
    """Refuse a call on a GPU that CUDA has no kernel for. Return whether deterministic mode has a say in that."""
    stem = call.operator.stem
    if stem not in _LISTED:
        return False
    operands = layouts_in(call.args)
    # Most kernels return before their checks where there is nothing to compute.
    if not operands or operands[0].device.type != "cuda" or any(known(operand.numel == 0) for operand in operands):
        return False
    if stem in MISSING_KERNELS:
        _require_dtype(call, MISSING_KERNELS[stem])
    if stem in COUNTED_IN_32_BITS:
        what, count = COUNTED_IN_32_BITS[stem]
        _require_32_bits(call.evaluate(count), what)
    if stem in _SIGNALS and operands[0].dtype in (float16, complex32):
        for length in call.evaluate(_SIGNALS[stem]):
            reason = "in float16, cuFFT needs a length that is a power of two, not {}; transform in float32"
            require(_LONGEST_HALF_SIGNAL % length == 0, reason, length)
    is_nondeterministic = stem in NONDETERMINISTIC and call.evaluate(NONDETERMINISTIC[stem])
    if is_nondeterministic and is_deterministic:
        raise ArgumentError(
            "CUDA has no deterministic kernel for this, and torch.use_deterministic_algorithms is on; "
            "give it warn_only=True"
        )
    return is_nondeterministic


def _require_dtype(call: Call, missing: MissingKernels) -> None:
    # The first argument decides, unless the operands are promoted to the result's dtype.
    deciding = call.layouts if call.operator.promotion is not None else layouts_in(call.args[:1])
    for layout in deciding:
        if layout.dtype in missing.dtypes and call.evaluate(missing.applies):
            raise UnsupportedDTypeError(f"CUDA has no kernel for {layout.dtype}; {missing.advice}")


def _require_32_bits(count: Size, what: str) -> None:
    """A count without an upper bound is let through, or every such model would carry the limit as a constraint."""
    if bounds(count)[1] != float("inf"):
        require(count <= _INT_MAX, "CUDA's kernel takes at most {:,} {}, not {}", _INT_MAX, what, count)
