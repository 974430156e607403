"""Sizes stay free where they are passed as a window, an offset or a count, and in forward-mode differentiation."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import metatensor as mt
from metatensor.torch import function

pytestmark = pytest.mark.filterwarnings("ignore")


def contrastive(x):
    rows = x[0, 0]
    similarity = torch.cat([rows, rows + 1]) @ torch.cat([rows, rows + 1]).T
    positives = torch.diag(similarity, rows.shape[0]) + similarity.diagonal(offset=-rows.shape[0])
    return similarity.clone().fill_diagonal_(-1e9).logsumexp(1).mean() - positives.mean()


def round_trip(x):
    signal, window = F.pad(x[0, 0], (4, 4)), torch.hann_window(4)
    spectrum = torch.stft(signal, 4, 2, window=window, return_complex=True)
    return torch.istft(spectrum, 4, 2, window=window, length=signal.shape[-1])


def tangent_in_another_layout(x):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.mT.contiguous().mT)
        return forward_ad.unpack_dual((dual * dual).sin()).tangent


def normalised_duals(x):
    grouped = torch.func.jvp(lambda each: F.group_norm(each * 2, 3, x[0, :, 0, 0]), (x,), (x.cos(),))[1]
    # Eager's gradient of this tangent fails its own gradcheck.
    return grouped + torch.func.jvp(lambda each: F.layer_norm(each, x.shape[3:]), (x,), (x.cos(),))[1].detach()


CALLS = {
    "avg_pool1d": lambda x: F.avg_pool1d(x[0], x.size(3)),
    "avg_pool2d": lambda x: F.avg_pool2d(x, x.shape[2:]),
    "avg_pool2d with options": lambda x: F.avg_pool2d(x, (x.size(2), 2), 1, (0, 1), count_include_pad=False),
    "avg_pool3d": lambda x: F.avg_pool3d(x, x.shape[1:]),
    "max_pool1d": lambda x: F.max_pool1d(x[0], x.size(3)),
    "max_pool1d with indices": lambda x: F.max_pool1d(x[0], x.size(3), return_indices=True)[1] + x.sum(),
    "max_pool2d": lambda x: F.max_pool2d(x, kernel_size=(x.size(2), 2), ceil_mode=True),
    "max_pool3d": lambda x: F.max_pool3d(x, (1, 1, x.size(3))),
    "adaptive_avg_pool1d": lambda x: F.adaptive_avg_pool1d(x[0], x.size(2)),
    "adaptive_max_pool1d": lambda x: F.adaptive_max_pool1d(x[0], x.size(2)),
    "adaptive_max_pool2d": lambda x: F.adaptive_max_pool2d(x, (x.size(3), 1)),
    "unfold": lambda x: x.flatten(2).unfold(2, x.size(3), x.size(2)),
    "one_hot": lambda x: F.one_hot(x.argmax(3), num_classes=x.size(3)) * x,
    "diagonals": contrastive,
    "istft": round_trip,
    "jvp": lambda x: torch.func.jvp(lambda each: (each @ each.mT).tanh(), (x,), (x,))[1],
    "normalised duals": normalised_duals,
    "make_dual": tangent_in_another_layout,
}


@pytest.mark.parametrize("name", CALLS)
def test_one_trace_gives_eagers_values_and_gradients_at_other_sizes(name):
    def with_gradient(x):
        result = CALLS[name](x.requires_grad_())
        return result.detach(), torch.autograd.grad(result.square().sum(), x)[0]

    program = mt.trace(function(with_gradient), mt.spec("float64[2, 3, h, w]"))
    for shape in (2, 3, 5, 7), (2, 3, 8, 4):
        x = torch.randn(shape, dtype=torch.float64)
        for got, expected in zip(program.run(x.numpy()), with_gradient(x), strict=True):
            torch.testing.assert_close(torch.as_tensor(got), expected, atol=1e-5, rtol=1e-5)


def test_a_square_window_needs_a_wide_enough_input():
    report = mt.check(function(lambda x: F.avg_pool2d(x, x.size(2))), mt.spec("float32[1, 1, h, w]"))
    assert report.ok and report.holds(h=9, w=9) and report.holds(h=9, w=8) is False


@pytest.mark.parametrize("spec", ["int64[3, 4]", "int64[3, n]"])
def test_pooling_integers_over_one_axis_is_refused(spec):
    with pytest.raises(RuntimeError):
        F.max_pool1d(torch.zeros(3, 4, dtype=torch.int64), 2)
    with pytest.raises(mt.DTypeError):
        mt.trace(function(lambda x: F.max_pool1d(x, 2)), mt.spec(spec))
