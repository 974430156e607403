"""The fused layers of onnxruntime's domain `com.microsoft`, apart from attention."""

from __future__ import annotations

from typing import Any

from ...core.checks import require
from ...core.dtypes import int32, uint8
from ...core.operands import axes, axis_of, require_expandable, require_shape
from ...symbolic import ceildiv
from ...tensor.arithmetic import where
from ..elements import as_tensor
from ..weights import unpack_bits
from .convolution import conv
from .indexing import gather
from .normalization import layer_normalization, rms_normalization
from .pointwise import gelu, hard_sigmoid, leaky_relu
from .products import gemm
from .quantization import dequantize_linear
from .registry import MICROSOFT, Numbers, Tensor, op, supported
from .shaping import narrow, trilu

_ACTIVATIONS: dict[str, Any] = {
    "": lambda x: x,
    "Relu": Tensor.relu,
    "Tanh": Tensor.tanh,
    "Sigmoid": Tensor.sigmoid,
    "Clip": Tensor.clamp,
    "LeakyRelu": lambda x, alpha: leaky_relu(x, alpha=alpha),
    "HardSigmoid": lambda x, alpha, beta: hard_sigmoid(x, alpha=alpha, beta=beta),
}

op("Trilu", domain=MICROSOFT)(trilu)


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return x
    require_shape(bias._layout, x.shape[-1:], "the bias")
    return x + bias


@op("Gelu", "BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(_biased(x, bias))


@op("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(_biased(x, bias), approximate="tanh")


@op("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * (x * alpha).sigmoid()


def _skipped(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    """The sum with a skip connection, of which only the batch may broadcast."""
    require_expandable(skip.shape, x.shape, "the skip")
    require_shape(skip._layout, [*skip.shape[:-2], *x.shape[-2:]], "the skip")
    return _biased(x + skip, bias)


@op("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = _skipped(x, skip, bias)
    return *layer_normalization(total, gamma, beta, epsilon=epsilon), total


@op("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = _skipped(x, skip, bias)
    result, inverse = rms_normalization(total, gamma, epsilon=epsilon)
    return result, inverse.new_zeros(inverse.shape), inverse, total


@op("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    ids: Tensor,
    segment_ids: Tensor | None = None,
    words: Tensor | None = None,
    positions: Tensor | None = None,
    segments: Tensor | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """The normalised sum of the embeddings, each sequence's length, and the sum itself."""
    batch, length = axes(ids._layout, 2, "the ids")
    table, total = as_tensor(positions), as_tensor(words)[ids]
    if position_ids is None:
        require(length <= table.shape[0], "{} tokens are more than the {} positions", length, table.shape[0])
    total = total + (narrow(table, 0, 0, length) if position_ids is None else table[position_ids])
    for name, given in ("the segment ids", segment_ids), ("the mask", mask):
        if given is not None:
            require_shape(given._layout, ids.shape, name)
    if segment_ids is not None:
        total = total + as_tensor(segments)[segment_ids]
    lengths = ids.new_zeros(batch) if mask is None else (mask == 1).sum(1)
    return layer_normalization(total, as_tensor(gamma), beta, epsilon=epsilon)[0], lengths.to(int32), total


@op("FusedMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a, b = a.movedim(0, -2) if transBatchA else a, b.movedim(0, -2) if transBatchB else b
    product = (a.mT if transA and a.ndim > 1 else a) @ (b.mT if transB and b.ndim > 1 else b)
    return product if alpha == 1 else product * alpha


def _activated(x: Tensor, activation: str, parameters: Numbers) -> Tensor:
    supported(activation in _ACTIVATIONS, f"the activation {activation!r}")
    result: Tensor = _ACTIVATIONS[activation](x, *parameters)
    return result


@op("FusedGemm", domain=MICROSOFT)
def fused_gemm(a: Tensor, b: Tensor, c: Tensor | None = None, *, activation: str = "", **options: Any) -> Tensor:
    parameters = [options.pop(name) for name in ("activation_alpha", "activation_beta") if name in options]
    return _activated(gemm(a, b, c, **options), activation, parameters)


@op("FusedConv", domain=MICROSOFT)
def fused_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Numbers = (),
    **window: Any,
) -> Tensor:
    result = conv(x, w, bias, **window)
    return _activated(result if addend is None else result + addend, activation, activation_params)


def _codes(packed: Tensor, bits: int, count: Any) -> Tensor:
    supported(bits in (2, 4, 8), f"{bits} bits")
    return unpack_bits(packed, bits, count)


@op("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    group_indices: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """`accuracy_level` lets a runtime round the input too. Here it never is."""
    supported(group_indices is None, "g_idx")
    blocks = ceildiv(K, block_size)
    codes = _codes(b.reshape(N, blocks, -1), bits, block_size).to(scales.dtype)
    zeros = None if zero_points is None else zero_points.reshape(N, -1)
    if zeros is not None and zeros.dtype is uint8:
        zeros = _codes(zeros, bits, blocks)
    centred = codes - (2 ** (bits - 1) if zeros is None else zeros.unsqueeze(-1))
    weight = narrow((centred * scales.reshape(N, blocks, 1)).flatten(1), 1, 0, K)
    return _biased(a @ weight.t(), bias)


@op("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    picked, blocked = axis_of(gather_axis, data.ndim), axis_of(quantize_axis, data.ndim)
    supported(picked == 0 < blocked and block_size > 0, "gathering other than whole rows of blocks")
    # An index that is out of range gives zeros.
    is_inside = (indices >= -data.shape[0]) & (indices < data.shape[0])
    rows = where(is_inside, indices, 0)
    codes, scales = as_tensor(gather(data, rows)), as_tensor(gather(scales, rows))
    zeros = None if zero_points is None else as_tensor(gather(zero_points, rows))
    if data.dtype is uint8:
        codes = _codes(codes, bits, codes.shape[-1] * 8 // bits)
        middle = scales.new_full((), 2 ** (bits - 1))
        zeros = middle if zeros is None else _codes(zeros, bits, scales.shape[-1])
    values = dequantize_linear(codes, scales, zeros, axis=blocked - data.ndim, block_size=block_size)
    return values * is_inside.reshape(*indices.shape, *[1] * (data.ndim - 1))
