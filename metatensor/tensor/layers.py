"""Layers as functions of MetaTensors, with the arguments of `torch.nn.functional`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from inspect import Parameter, Signature
from typing import Any

from ..core.checks import require
from ..core.errors import ArgumentValueError
from ..symbolic import Expr, Size, product
from . import creation
from .arithmetic import where
from .frontend import call, tensor_from
from .shaping import listed
from .tensor import MetaTensor

Layer = Callable[..., MetaTensor]
Maybe = MetaTensor | None


def choice(name: str, value: Any, options: Sequence[Any]) -> int:
    if value not in options:
        raise ArgumentValueError(f"{name} is one of {', '.join(map(str, options))}, not {value!r}")
    return options.index(value)


def linear(input: MetaTensor, weight: MetaTensor, bias: Maybe = None) -> MetaTensor:
    if bias is None or weight.ndim != 2:
        return input @ weight.t() if bias is None else input @ weight.t() + bias
    rows = input if input.ndim == 2 else input.reshape(product(input.shape[:-1]), input.shape[-1])
    result = tensor_from("addmm", bias, rows, weight.t())
    return result if input.ndim == 2 else result.view(*input.shape[:-1], weight.shape[0])


def bilinear(input1: MetaTensor, input2: MetaTensor, weight: MetaTensor, bias: Maybe = None) -> MetaTensor:
    left, right = (each.reshape(-1, each.shape[-1]) for each in (input1, input2))
    result = tensor_from("_trilinear", left, weight, right, [1, 3], [0], [1, 2], [2, 3]).view(*input1.shape[:-1], -1)
    return result if bias is None else result + bias


def _spatial(value: Any, count: int) -> list[Size]:
    sizes = listed([value])
    return sizes * count if len(sizes) == 1 else sizes


def _convolve(
    count: int,
    input: MetaTensor,
    weight: MetaTensor,
    bias: Maybe,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    extra: Any,
    groups: int,
) -> MetaTensor:
    require(weight.ndim == count + 2, "conv{}d: the weight must be {}-D, not {}-D", count, count + 2, weight.ndim)
    if input.ndim == count + 1:
        return _convolve(count, input[None], weight, bias, stride, padding, dilation, transposed, extra, groups)[0]
    stride, dilation = _spatial(stride, count), _spatial(dilation, count)
    if isinstance(padding, str):
        is_same = choice("padding", padding, ("valid", "same"))
        require(not is_same or all(step == 1 for step in stride), "conv{}d: 'same' padding needs stride 1", count)
        margins = [is_same * spread * (size - 1) for spread, size in zip(dilation, weight.shape[2:])]
        if any(margin % 2 for margin in margins):
            input = pad(input, [amount for margin in reversed(margins) for amount in (0, margin % 2)])
        padding = [margin // 2 for margin in margins]
    return tensor_from(
        "convolution",
        input,
        weight,
        bias,
        stride,
        _spatial(padding, count),
        dilation,
        transposed,
        _spatial(extra, count),
        groups,
    )


def _convolution(count: int) -> Layer:
    def conv(
        input: MetaTensor,
        weight: MetaTensor,
        bias: Maybe = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> MetaTensor:
        return _convolve(count, input, weight, bias, stride, padding, dilation, False, 0, groups)

    return conv


def _transposed_convolution(count: int) -> Layer:
    def conv_transpose(
        input: MetaTensor,
        weight: MetaTensor,
        bias: Maybe = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> MetaTensor:
        return _convolve(count, input, weight, bias, stride, padding, dilation, True, output_padding, groups)

    return conv_transpose


def _pooled(name: str, count: int, input: MetaTensor, windows: Sequence[tuple[Any, int]], *options: Any) -> Any:
    """`windows` pairs each per-axis argument with its neutral value, since 1-D pooling runs as 2-D."""
    arguments = [[neutral] * (count == 1) + _spatial(value, count) for value, neutral in windows]
    result = call(name.format(max(count, 2)), input.unsqueeze(-2) if count == 1 else input, *arguments, *options)
    if count > 1:
        return result
    return tuple(each.squeeze(-2) for each in result) if isinstance(result, tuple) else result.squeeze(-2)


def _max_pool(count: int) -> Callable[..., Any]:
    def max_pool(
        input: MetaTensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        windows = (kernel_size, 1), (stride or kernel_size, 1), (padding, 0), (dilation, 1)
        result = _pooled("max_pool{}d_with_indices", count, input, windows, ceil_mode)
        return result if return_indices else result[0]

    return max_pool


def _avg_pool(count: int) -> Layer:
    def avg_pool(
        input: MetaTensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Any:
        windows = (kernel_size, 1), (stride or kernel_size, 1), (padding, 0)
        return _pooled("avg_pool{}d", count, input, windows, ceil_mode, count_include_pad, divisor_override)

    return avg_pool


def _adaptive_pool(name: str, count: int) -> Callable[..., Any]:
    def adaptive_pool(input: MetaTensor, output_size: Any, return_indices: bool = False) -> Any:
        wanted = [output_size] * count if isinstance(output_size, int | Expr) else output_size
        sizes = [own if size is None else size for size, own in zip(wanted, input.shape[-count:])]
        result = _pooled(name, count, input, [(sizes, 1)])
        return result[0] if isinstance(result, tuple) and not return_indices else result

    return adaptive_pool


conv1d, conv2d, conv3d = (_convolution(count) for count in (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = (_transposed_convolution(count) for count in (1, 2, 3))
max_pool1d, max_pool2d, max_pool3d = (_max_pool(count) for count in (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = (_avg_pool(count) for count in (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = (
    _adaptive_pool("_adaptive_avg_pool{}d", count) for count in (1, 2, 3)
)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = (
    _adaptive_pool("adaptive_max_pool{}d", count) for count in (1, 2, 3)
)


def _lp_pool(count: int) -> Layer:
    def lp_pool(
        input: MetaTensor, norm_type: float, kernel_size: Any, stride: Any = None, ceil_mode: bool = False
    ) -> MetaTensor:
        means = _avg_pool(count)(input**norm_type, kernel_size, stride, 0, ceil_mode)
        return (means * product(_spatial(kernel_size, count))) ** (1 / norm_type)

    return lp_pool


lp_pool1d, lp_pool2d, lp_pool3d = (_lp_pool(count) for count in (1, 2, 3))


def local_response_norm(
    input: MetaTensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> MetaTensor:
    squares = pad(input.square().movedim(1, -1), [size // 2, (size - 1) // 2])
    return input / (squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1) * alpha + k) ** beta  # type: ignore[no-any-return]


def layer_norm(
    input: MetaTensor, normalized_shape: Any, weight: Maybe = None, bias: Maybe = None, eps: float = 1e-5
) -> MetaTensor:
    result: MetaTensor = call("native_layer_norm", input, listed([normalized_shape]), weight, bias, eps)[0]
    return result


def rms_norm(input: MetaTensor, normalized_shape: Any, weight: Maybe = None, eps: float | None = None) -> MetaTensor:
    result: MetaTensor = call("_fused_rms_norm", input, listed([normalized_shape]), weight, eps)[0]
    return result


def batch_norm(
    input: MetaTensor,
    running_mean: Maybe,
    running_var: Maybe,
    weight: Maybe = None,
    bias: Maybe = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> MetaTensor:
    if training:
        samples = product((input.shape[0], *input.shape[2:]))
        require(
            samples > 1, "batch_norm: training needs more than one value for each channel", error=ArgumentValueError
        )
    result: MetaTensor = call(
        "native_batch_norm", input, weight, bias, running_mean, running_var, training, momentum, eps
    )[0]
    return result


def group_norm(
    input: MetaTensor, num_groups: Any, weight: Maybe = None, bias: Maybe = None, eps: float = 1e-5
) -> MetaTensor:
    require(input.ndim >= 2, "group_norm: the input needs 2 axes at least, not {}", input.ndim)
    sizes = *input.shape[:2], product(input.shape[2:])
    result: MetaTensor = call("native_group_norm", input, weight, bias, *sizes, num_groups, eps)[0]
    return result


def instance_norm(
    input: MetaTensor,
    running_mean: Maybe = None,
    running_var: Maybe = None,
    weight: Maybe = None,
    bias: Maybe = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> MetaTensor:
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(input.flatten(2).mean(2).mean(0), momentum)
        running_var.lerp_(input.flatten(2).var(2).mean(0), momentum)
    return group_norm(input.contiguous(), input.shape[1], weight, bias, eps)


def normalize(input: MetaTensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> MetaTensor:
    return input / input.norm(p, dim, keepdim=True).clamp_min(eps)  # type: ignore[no-any-return]


def _activation(name: str, *fixed: Any, **defaults: Any) -> Layer:
    """The operator takes the arguments in `defaults`, which a caller may set, and then those in `fixed`."""
    signature = Signature(
        [Parameter(each, Parameter.POSITIONAL_OR_KEYWORD, default=None) for each in (*defaults, "inplace")]
    )

    def activate(input: MetaTensor, *args: Any, **kwargs: Any) -> MetaTensor:
        given = signature.bind(*args, **kwargs).arguments if args or kwargs else {}
        return tensor_from(name + "_" * given.pop("inplace", False), input, *(defaults | given).values(), *fixed)

    return activate


relu = _activation("relu")
silu = _activation("silu")
mish = _activation("mish")
sigmoid = _activation("sigmoid")
tanh = _activation("tanh")
hardsigmoid = _activation("hardsigmoid")
hardswish = _activation("hardswish")
leaky_relu = _activation("leaky_relu", negative_slope=0.01)
elu = _activation("elu", alpha=1.0)
celu = _activation("celu", alpha=1.0)
selu = _activation("elu", 1.6732632423543772, 1.0507009873554805)
hardtanh = _activation("hardtanh", min_val=-1.0, max_val=1.0)
relu6 = _activation("hardtanh", 0, 6)
softplus = _activation("softplus", beta=1.0, threshold=20.0)
softshrink = _activation("softshrink", lambd=0.5)
hardshrink = _activation("hardshrink", lambd=0.5)
threshold = _activation("threshold", threshold=0, value=0)
glu = _activation("glu", dim=-1)


def gelu(input: MetaTensor, approximate: str = "none") -> MetaTensor:
    return tensor_from("gelu", input, approximate=approximate)


def logsigmoid(input: MetaTensor) -> MetaTensor:
    result: MetaTensor = call("log_sigmoid_forward", input)[0]
    return result


def softsign(input: MetaTensor) -> MetaTensor:
    return input / (input.abs() + 1)


def tanhshrink(input: MetaTensor) -> MetaTensor:
    return input - input.tanh()


def softmin(input: MetaTensor, dim: Any = -1) -> MetaTensor:
    return (-input).softmax(dim)


def prelu(input: MetaTensor, weight: MetaTensor) -> MetaTensor:
    return tensor_from("_prelu_kernel", input, weight.view(-1, *[1] * (input.ndim - 2)))


def dropout(input: MetaTensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> MetaTensor:
    require(0 <= p <= 1, "dropout: p must be from 0 to 1, not {}", p, error=ArgumentValueError)
    result: MetaTensor = call("native_dropout", input, p, True)[0] if training and p else input
    return input.copy_(result) if inplace and result is not input else result


def _channel_dropout(count: int) -> Layer:
    def drop_channels(input: MetaTensor, p: float = 0.5, training: bool = True) -> MetaTensor:
        return input * dropout(input.new_ones(*input.shape[:-count], *[1] * count), p) if training and p else input

    return drop_channels


dropout1d, dropout2d, dropout3d = (_channel_dropout(count) for count in (1, 2, 3))


def scaled_dot_product_attention(
    query: MetaTensor,
    key: MetaTensor,
    value: MetaTensor,
    attn_mask: Maybe = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> MetaTensor:
    if attn_mask is not None and attn_mask.dtype == "bool":
        attn_mask = where(attn_mask, creation.zeros((), dtype=query.dtype), -math.inf)
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    shapes = {(*each.shape[:-2], each.shape[-1]) for each in (query, key, value)}
    if query.ndim == 4 and len(shapes) == 1 and not dropout_p:
        fused: MetaTensor = call(
            "_scaled_dot_product_flash_attention_for_cpu",
            query,
            key,
            value,
            0.0,
            is_causal,
            attn_mask=attn_mask,
            scale=scale,
        )[0]
        return fused
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(
            creation.ones(scores.shape[-2:], dtype="bool", device=query.device).triu(1), -math.inf
        )
    weights = tensor_from("_safe_softmax", scores if attn_mask is None else scores + attn_mask, -1)
    return dropout(weights, dropout_p) @ value


def embedding(input: MetaTensor, weight: MetaTensor, padding_idx: int | None = None) -> MetaTensor:
    return tensor_from("embedding", weight, input)


def embedding_bag(
    input: MetaTensor,
    weight: MetaTensor,
    offsets: Maybe = None,
    *,
    mode: str = "mean",
    per_sample_weights: Maybe = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> MetaTensor:
    require(
        (input.ndim == 2) == (offsets is None),
        "embedding_bag: offsets go with a 1-D input, and only with that",
        error=ArgumentValueError,
    )
    if offsets is None:
        offsets = creation.arange(input.shape[0], dtype=input.dtype, device=input.device) * input.shape[1]
        include_last_offset = False
    options = (
        choice("mode", mode, ("sum", "mean", "max")),
        False,
        None if per_sample_weights is None else per_sample_weights.flatten(),
    )
    padding = -1 if padding_idx is None else padding_idx % weight.shape[0]
    result: MetaTensor = call(
        "_embedding_bag_forward_only", weight, input.flatten(), offsets, False, *options, include_last_offset, padding
    )[0]
    return result


def one_hot(tensor: MetaTensor, num_classes: Size = -1) -> MetaTensor:
    count = tensor.max().item() + 1 if num_classes == -1 else num_classes
    result: MetaTensor = tensor.new_zeros(*tensor.shape, count).scatter(-1, tensor[..., None], 1)
    return result


def pad(input: MetaTensor, pad: Sequence[Size], mode: str = "constant", value: Any = None) -> MetaTensor:
    kind = choice("mode", mode, ("constant", "reflect", "replicate", "circular"))
    if mode == "constant":
        return tensor_from("constant_pad_nd", input, list(pad), 0 if value is None else value)
    if mode != "circular":
        return tensor_from(f"{'reflection' if kind == 1 else 'replication'}_pad{len(pad) // 2}d", input, list(pad))
    for back, (before, after) in enumerate(zip(pad[::2], pad[1::2]), 1):
        ends = input.narrow(-back, input.shape[-back] - before, before), input.narrow(-back, 0, after)
        input = tensor_from("cat", [ends[0], input, ends[1]], -back)
    return input


def interpolate(
    input: MetaTensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> MetaTensor:
    choice("mode", mode, ("nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear", "area"))
    require(
        (size is None) != (scale_factor is None),
        "interpolate: give either size or scale_factor",
        error=ArgumentValueError,
    )
    count = input.ndim - 2
    choice(
        "the number of spatial axes",
        count,
        {"linear": [1], "bilinear": [2], "bicubic": [2], "trilinear": [3]}.get(mode, [1, 2, 3]),
    )
    scales = list(scale_factor) if isinstance(scale_factor, list | tuple) else [scale_factor] * count
    sizes = (
        [math.floor(own * scale) for own, scale in zip(input.shape[2:], scales)]
        if size is None
        else _spatial(size, count)
    )
    if mode == "area":
        pooled: MetaTensor = _adaptive_pool("_adaptive_avg_pool{}d", count)(input, sizes)
        return pooled
    name = f"upsample_{mode.replace('-', '_')}{count}d"
    name = f"_{name}_aa" if antialias else f"_{name}" if mode == "nearest-exact" else name
    corners = [] if "nearest" in mode else [bool(align_corners)]
    return tensor_from(name, input, sizes, *corners, *([] if recompute_scale_factor else scales))


def grid_sample(
    input: MetaTensor,
    grid: MetaTensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> MetaTensor:
    options = (
        choice("mode", mode, ("bilinear", "nearest", "bicubic")),
        choice("padding_mode", padding_mode, ("zeros", "border", "reflection")),
    )
    return tensor_from(f"grid_sampler_{3 if input.ndim == 5 else 2}d", input, grid, *options, bool(align_corners))


def affine_grid(theta: MetaTensor, size: Sequence[Size], align_corners: bool | None = None) -> MetaTensor:
    return tensor_from("affine_grid_generator", theta, list(size), bool(align_corners))


def pixel_shuffle(input: MetaTensor, upscale_factor: int) -> MetaTensor:
    return tensor_from("pixel_shuffle", input, upscale_factor)


def pixel_unshuffle(input: MetaTensor, downscale_factor: int) -> MetaTensor:
    return tensor_from("pixel_unshuffle", input, downscale_factor)


def unfold(input: MetaTensor, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> MetaTensor:
    return tensor_from("im2col", input, *[_spatial(each, 2) for each in (kernel_size, dilation, padding, stride)])


def fold(
    input: MetaTensor, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> MetaTensor:
    return tensor_from(
        "col2im", input, *[_spatial(each, 2) for each in (output_size, kernel_size, dilation, padding, stride)]
    )
