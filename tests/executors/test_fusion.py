"""Fused convolutions and pools, and images with their channels last, against eager PyTorch."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import metatensor as mt
from metatensor.torch import function


class Block(nn.Module):
    """A convolution with its batch norm, between two others so that its images can lie channels last."""

    def __init__(self, join, channels=32, kernel=3, **options):
        super().__init__()
        self.join = join
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.first, self.last = nn.Conv2d(2, channels, 1), nn.Conv2d(channels, 3, 1)
            self.conv = nn.Conv2d(channels, channels, kernel, **{"padding": 1} | options)
            self.norm = nn.BatchNorm2d(channels)
            for vector in self.norm.running_mean, self.norm.running_var, self.norm.weight.data, self.norm.bias.data:
                vector.uniform_(0.5, 2)
        self.eval().requires_grad_(False)

    def forward(self, x):
        return self.join(self, self.first(x))


def images(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def agrees(model, x, spec=None):
    results = mt.trace(model, x if spec is None else mt.spec(spec)).bind()(x)
    exact = copy.deepcopy(model).double()(x.double())
    for got, expected in zip(*[part if isinstance(part, tuple) else [part] for part in (results, exact)], strict=True):
        scale = expected[expected.isfinite()].abs().max().item()
        # The bound that docs/figures.md states for sums.
        np.testing.assert_allclose(got, expected, rtol=0, atol=24 * np.finfo("float32").eps * scale)


def read_twice(block, x):
    plain = block.conv(x)
    return block.norm(plain).relu(), plain


def viewed_before_a_write(block, x):
    y = block.conv(x)
    corner = y[:, :, 0]
    return block.last(y.relu_()), corner


def added_to_another(block, x):
    other = x * 2
    return block.last(other.add_(block.norm(block.conv(x))).relu_()), other.mean((2, 3))


JOINS = {
    "residual": lambda block, x: block.last((block.norm(block.conv(x)) + x).relu()),
    "in place": lambda block, x: block.last(block.norm(block.conv(x)).add_(x).relu_()),
    "onto its input": lambda block, x: block.last(x.add_(block.conv(x))),
    "onto another": added_to_another,
    "scaled": lambda block, x: block.last(torch.add(x, block.conv(x), alpha=2)),
    "broadcast": lambda block, x: block.last(block.conv(x) + x.mean((2, 3), keepdim=True)),
    "transposed": lambda block, x: block.last(block.conv(x).mT.relu()),
    "clamped": lambda block, x: block.last(F.relu6(block.norm(block.conv(x * 9)))),
    "returned": lambda block, x: (block.conv(x) + x).relu(),
    "read twice": read_twice,
    "viewed": viewed_before_a_write,
    "flattened": lambda block, x: block.conv(x).relu().flatten(1) * 2,
    "pooled": lambda block, x: F.avg_pool2d(F.max_pool2d(F.pad(F.silu(block.conv(x)), (1, 0)), 2), 2) + 1,
    "joined": lambda block, x: block.last(torch.cat([block.conv(x), x], 2)),
}


@pytest.mark.parametrize("join", JOINS)
def test_calls_after_a_convolution(join):
    agrees(Block(JOINS[join]), images(2, 2, 7, 9), "f32[n, 2, h, w]")


@pytest.mark.parametrize("groups", [1, 2, 32])
def test_images_of_several_blocks(groups):
    agrees(Block(JOINS["onto another"], groups=groups), images(2, 2, 67, 70), "f32[n, 2, h, w]")


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=40)
@given(pairs(1, 3), pairs(1, 2), pairs(0, 3), pairs(1, 2), st.sampled_from([1, 2, 32]), pairs(5, 11), st.booleans())
def test_convolutions_of_any_form(kernel, stride, padding, dilation, groups, sizes, is_usual):
    options = {} if is_usual else {"kernel": kernel, "stride": stride, "dilation": dilation, "groups": groups}
    block = Block(lambda block, x: block.last(block.norm(block.conv(x)).relu()), padding=padding, **options)
    agrees(block, images(2, 2, *sizes))


@pytest.mark.parametrize("odd", [np.inf, np.nan])
def test_a_pixel_that_is_no_number_reaches_only_its_own_windows(odd):
    model, x = nn.Conv2d(32, 32, 3, padding=1).requires_grad_(False), images(1, 32, 10, 10)
    x[0, 0, 4, 4] = odd
    agrees(model, x.contiguous(memory_format=torch.channels_last))


def test_a_batch_without_images():
    block = Block(JOINS["residual"])
    run = mt.trace(block, mt.empty(mt.Dim("n", min=0), 2, 8, 8)).bind()
    assert run(images(0, 2, 8, 8)).shape == (0, 3, 8, 8)


@settings(max_examples=40)
@given(pairs(1, 4), pairs(1, 3), pairs(0, 2), pairs(1, 2), pairs(7, 10), st.booleans())
def test_max_pools_without_their_indices(kernel, stride, padding, dilation, sizes, ceil_mode):
    assume(all(2 * pad <= width for pad, width in zip(padding, kernel)))
    x = images(2, 3, *sizes)
    x[0, 0, 2, 2] = np.nan

    def pool(x):
        return F.max_pool2d(x, kernel, stride, padding, dilation, ceil_mode)

    np.testing.assert_array_equal(mt.trace(function(pool), x).run(x), pool(x))
