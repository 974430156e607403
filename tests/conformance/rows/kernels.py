"""Calls for each kernel that the slice of PyTorch's samples leaves out, or reaches only where it gives zeros.

`make mutation ARGS=--all` names any kernel that needs one.
"""

import math

import torch
import torch.nn.functional as F

from ..cases import row, t

aten = torch.ops.aten
matrix, positive, bits = t(3, 4), t(3, 4, low=1.5, high=4), t(3, 4, dtype=torch.int64, low=1, high=6)
repeats = torch.tensor([[3.0, 1.0], [3.0, 1.0], [2.0, 5.0], [3.0, 1.0]])
extremes = torch.tensor([1.0, math.inf, -math.inf, math.nan])
some, every = matrix > 0, torch.ones(3, 4, dtype=torch.bool)
indices = torch.tensor([2, 0])
image, volume = t(2, 4, 6, 7), t(1, 2, 5, 6, 7)


def learned(tensor):
    """A row with such a tensor has its gradients compared too."""
    return tensor.clone().requires_grad_()


def bitwise_rows():
    yield from (row(shift.Scalar, bits * 8, 2) for shift in (aten.__lshift__, aten.__rshift__))
    yield from (row(shift.Tensor, bits * 8, bits) for shift in (aten.__lshift__, aten.__rshift__))
    for packet in aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor:
        yield row(packet.Scalar, bits, 3)
        yield row(packet.Scalar_Tensor, 3, bits)
    for packet in aten.bitwise_left_shift, aten.bitwise_right_shift:
        yield row(packet.Tensor_Scalar, bits * 8, 2)
        yield row(packet.Scalar_Tensor, 200, bits)


def polynomial_rows():
    chebyshev = [f"{shift}chebyshev_polynomial_{kind}" for shift in ("", "shifted_") for kind in "tuvw"]
    others = ["hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l", "legendre_polynomial_p"]
    for name in chebyshev + others:
        packet = getattr(aten, f"special_{name}")
        yield row(packet.n_scalar, t(3, 4, low=0, high=1), 3)
        yield row(packet.x_scalar, 0.3, bits.float())


def window_rows():
    for packet in aten.bartlett_window, aten.blackman_window, aten.hamming_window, aten.hann_window, aten.kaiser_window:
        yield row(packet.default, 8)
        yield row(packet.periodic, 8, False)
    yield row(aten.hamming_window.periodic_alpha, 8, True, 0.6)
    yield row(aten.hamming_window.periodic_alpha_beta, 8, True, 0.6, 0.3)


def spacing_rows():
    start, end = torch.tensor(0.5), torch.tensor(2.0)
    for packet in aten.linspace, aten.logspace:
        yield row(packet.default, 0.5, 2.0, 4)
        yield row(packet.Scalar_Tensor, 0.5, end, 4)
        yield row(packet.Tensor_Scalar, start, 2.0, 4)
        yield row(packet.Tensor_Tensor, start, end, 4)


def rrelu_gradient(grad, x, noise):
    return aten.rrelu_with_noise_backward(grad, x, noise, 0.1, 0.6, training=True, self_is_result=False)


def strided_convolution(x, weight, bias):
    flags = dict(benchmark=False, deterministic=False, cudnn_enabled=False, allow_tf32=False)
    return aten._convolution(x, weight, bias, [2, 1], [1, 0], [1, 1], False, [0, 0], 2, **flags)


def ctc_loss_with_listed_lengths(scores, targets):
    loss, _ = aten._ctc_loss.default(scores.log_softmax(-1), targets, [6, 5], [3, 2])
    return loss


def fake_quantize_with_tensors(x, scale, zero_point):
    return torch.fake_quantize_per_tensor_affine(x, scale, zero_point, -20, 20)


POINTWISE = [
    *bitwise_rows(),
    *polynomial_rows(),
    *[row(test, extremes) for test in (torch.isinf, torch.isnan, torch.isneginf, torch.isposinf)],
    row(torch.logical_xor, some, every),
    row(aten.copysign.Scalar, matrix, -1),
    row(aten.div.Scalar_mode, matrix, 0.7, rounding_mode="floor"),
    row(aten.floor_divide.Scalar, matrix, 0.7),
    row(aten.fmod.Scalar, matrix, 0.7),
    row(aten.remainder.Scalar_Tensor, 7, positive),
    row(aten.xlogy.Scalar_Other, matrix, 3),
    row(aten.xlogy.Scalar_Self, 3, positive),
    row(aten.special_xlog1py.other_scalar, matrix, 3),
    row(aten.special_zeta.other_scalar, positive, 2),
    row(aten.special_zeta.self_scalar, 2, positive),
    row(aten.native_dropout_backward.default, matrix, some, 2.0),
    row(rrelu_gradient, positive, matrix, t(3, 4, low=0.1, high=0.6)),
    row(fake_quantize_with_tensors, matrix, torch.tensor(0.25), torch.tensor(2, dtype=torch.int32)),
]
FACTORIES_AND_COPIES = [
    *window_rows(),
    *spacing_rows(),
    row(aten.fft_fftfreq.default, 6, 0.5),
    row(aten.range.default, 1, 4),
    row(aten.fill_.Tensor, matrix, torch.tensor(2.5)),
    row(aten._lazy_clone.default, matrix),
    row(aten._reshape_copy.default, matrix, [2, 6]),
]
REDUCTIONS = [
    row(aten._is_all_true.default, every),
    row(aten._is_any_true.default, some),
    row(aten.all.dims, torch.stack([some, every]), [1, 2]),
    row(aten.any.dims, torch.stack([some, ~every]), [1, 2]),
    row(aten.count_nonzero.dim_IntList, some, [1]),
    row(aten.norm.Scalar, matrix, 3),
    row(aten.norm.ScalarOpt_dtype, matrix, 3, dtype=torch.float64),
    row(aten.prod.default, positive),
]
INDEXING_AND_SORTING = [
    row(aten._index_put_impl.default, matrix, [indices], t(2, 4)),
    row(aten._unsafe_index_put.default, matrix, [indices], t(2, 4)),
    row(aten._unsafe_index.Tensor, matrix, [indices]),
    row(aten.scatter.value_reduce, matrix, 1, bits[:, :1] % 4, 2.0, reduce="multiply"),
    row(aten.nonzero_static.default, some, size=10),
    row(aten.sort.stable, repeats, stable=True, dim=0, descending=True),
    row(aten.searchsorted.Tensor, torch.arange(-9.0, 9, 2), matrix),
    row(aten.searchsorted.Scalar, torch.arange(-9.0, 9, 2), 2.5),
    row(aten.isin.Tensor_Scalar, repeats, 3),
    row(aten.isin.Tensor_Tensor, repeats, torch.tensor([1.0, 5.0])),
    row(aten._unique.default, repeats, True, True),
    row(aten._unique2.default, repeats, True, True, True),
    row(aten.unique_dim.default, repeats, 0, True, True, True),
    row(aten.unique_dim_consecutive.default, repeats, 0, True, True),
    row(aten.histogram.bins_tensor, matrix, torch.tensor([-9.0, -2.0, 1.0, 9.0])),
    row(aten.histogram.bins_tensor, matrix.half(), torch.tensor([-9.0, -2.0, 1.0, 9.0]).half()),
]
LAYERS = [
    row(strided_convolution, image, t(6, 2, 3, 3), t(6)),
    row(aten.native_channel_shuffle.default, image, 2),
    row(aten.reflection_pad3d.default, learned(volume), [1, 2, 0, 1, 2, 1]),
    row(aten.replication_pad3d.default, learned(volume), [1, 2, 0, 1, 2, 1]),
    row(aten.fractional_max_pool2d.default, learned(image), [2, 2], [3, 4], t(2, 4, 2, low=0, high=1)),
    row(aten.fractional_max_pool3d.default, learned(volume), [2, 2, 2], [2, 3, 4], t(1, 2, 3, low=0, high=1)),
    row(aten._grid_sampler_2d_cpu_fallback.default, image, t(2, 3, 3, 2, low=-1, high=1), 0, 0, False),
    row(aten.grid_sampler_3d.default, learned(volume), learned(t(1, 2, 3, 2, 3, low=-1, high=1)), 0, 0, False),
    row(torch.cdist, learned(matrix), learned(t(5, 4)), p=3),
]
LOSSES = [
    row(F.binary_cross_entropy, learned(t(3, 4, low=0.1, high=0.9)), some.float(), reduction="none"),
    row(F.smooth_l1_loss, learned(matrix), positive, reduction="none"),
    row(F.multi_margin_loss, learned(matrix), torch.tensor([1, 3, 0]), reduction="none"),
    row(F.nll_loss, learned(image), t(2, 6, 7, dtype=torch.int64, low=0, high=4), reduction="none"),
    row(ctc_loss_with_listed_lengths, learned(t(6, 2, 4)), torch.tensor([[1, 2, 2], [3, 1, 0]])),
]
ROWS = POINTWISE + FACTORIES_AND_COPIES + REDUCTIONS + INDEXING_AND_SORTING + LAYERS + LOSSES
