"""torchvision's operators, against plain PyTorch where that can say the same, and against torchvision if installed."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import metatensor as mt
import metatensor.torch
from metatensor.tensor.adapter import call

# The whole of the second image, of 6 by 8 pixels, and the first image's top left 4 by 4.
REGIONS = torch.tensor([[1.0, 0, 0, 8, 6], [0, 0, 0, 4, 4]])


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def run(name, *args):
    """The results of our rule and kernel for an operator."""
    arrays = [arg.detach().numpy() for arg in args if isinstance(arg, torch.Tensor)]

    def function(*tensors):
        given = iter(tensors)
        return call(f"torchvision::{name}", *[next(given) if isinstance(arg, torch.Tensor) else arg for arg in args])

    return mt.trace(function, *arrays).run(*arrays)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=1e-4, atol=1e-4, strict=True)


def pooled_crops(x, pool):
    return torch.stack([pool(x[1, :, :6, :8], 2), pool(x[0, :, :4, :4], 2)])


def by_position(pooled):
    """Each of the 2 by 2 bins from a channel of its own."""
    return pooled.flatten(2).unflatten(1, (-1, 4)).diagonal(0, 2, 3).unflatten(2, (2, 2))


def test_nms_drops_the_boxes_that_overlap_a_better_one():
    boxes = torch.tensor([[0.0, 0, 4, 4], [1, 0, 5, 4], [2, 0, 6, 4], [9, 9, 10, 10]])
    assert run("nms", boxes, torch.tensor([0.5, 0.4, 0.3, 0.9]), 0.5).tolist() == [3, 0, 2]


def test_what_nms_keeps_can_index_its_boxes_and_is_never_nothing():
    report = mt.check(
        lambda boxes, scores: boxes[call("torchvision::nms", boxes, scores, 0.5)].amax(0),
        mt.spec("float32[k, m]"),
        mt.spec("float32[k]"),
    )
    assert report.verdict == "ok" and [needed.text for needed in report.requirements] == ["m == 4"]
    assert "needs values" not in str(report)


def test_roi_align_on_whole_pixels_is_average_pooling():
    x, grad = draw(2, 4, 7, 9).requires_grad_(), draw(2, 4, 2, 2)
    expected = pooled_crops(x, F.adaptive_avg_pool2d)
    assert_close(run("roi_align", x, REGIONS, 1.0, 2, 2, -1, True), expected)
    ours = run("_roi_align_backward", grad, REGIONS, 1.0, 2, 2, *x.shape, -1, True)
    assert_close(ours, *torch.autograd.grad(expected, x, grad))


def test_roi_pool_is_adaptive_max_pooling():
    x, grad = draw(2, 4, 7, 9).requires_grad_(), draw(2, 4, 2, 2)
    regions, expected = REGIONS - torch.tensor([0, 0, 0, 1, 1]), pooled_crops(x, F.adaptive_max_pool2d)
    largest, places = run("roi_pool", x, regions, 1.0, 2, 2)
    assert_close(largest, expected)
    ours = run("_roi_pool_backward", grad, regions, torch.from_numpy(places), 1.0, 2, 2, *x.shape)
    assert_close(ours, *torch.autograd.grad(expected, x, grad))


@pytest.mark.parametrize(("name", "options"), [("ps_roi_align", (1.0, 2, 2, -1)), ("ps_roi_pool", (1.0, 2, 2))])
def test_pooling_by_position_takes_each_bin_from_its_own_channel(name, options):
    x, grad = draw(2, 8, 7, 9).requires_grad_(), draw(2, 2, 2, 2)
    expected = by_position(pooled_crops(x, F.adaptive_avg_pool2d))
    pooled, channels = run(name, x, REGIONS, *options)
    assert_close(pooled, expected)
    ours = run(f"_{name}_backward", grad, REGIONS, torch.from_numpy(channels), *options, *x.shape)
    assert_close(ours, *torch.autograd.grad(expected, x, grad))


def test_a_deformable_convolution_of_one_tap_is_grid_sampling():
    shapes = (2, 4, 5, 6), (6, 2, 1, 1), (2, 2, 5, 6), (2, 1, 5, 6), (6,)
    operands = x, weight, offset, mask, bias = [
        draw(*shape, seed=seed).requires_grad_() for seed, shape in enumerate(shapes)
    ]
    rows, columns = torch.arange(5)[:, None] + offset[:, 0], torch.arange(6) + offset[:, 1]
    grid = torch.stack([columns / 2.5 - 1, rows / 2 - 1], -1)
    expected = F.conv2d(F.grid_sample(x, grid, align_corners=True) * mask, weight, bias, groups=2)
    options, grad = (1, 1, 0, 0, 1, 1, 2, 1, True), draw(*expected.shape)
    assert_close(run("deform_conv2d", *operands, *options), expected)
    ours = run("_deform_conv2d_backward", grad, *operands, *options)
    for own, other in zip(ours, torch.autograd.grad(expected, operands, grad), strict=True):
        assert_close(own, other)


def test_a_deformable_convolution_without_offsets_is_a_plain_one():
    x, weight, bias = draw(2, 4, 7, 8), draw(3, 4, 3, 2), draw(3)
    expected = F.conv2d(x, weight, bias, (2, 1), (1, 2), (1, 3))
    offset = torch.zeros(2, 24, *expected.shape[2:])
    assert_close(
        run("deform_conv2d", x, weight, offset, torch.zeros(2, 1), bias, 2, 1, 1, 2, 1, 3, 1, 2, False), expected
    )


def calls_of_torchvision(ops, seed):
    """Functions of an image, with further operands. Regions may be tiny, or reach beyond the image."""
    corners = draw(6, 2, seed=seed) * 6 + 5
    regions = torch.cat([torch.arange(6)[:, None] % 2, corners, corners + draw(6, 2, seed=seed + 9).abs() * 9 + 0.1], 1)
    samples, shapes = seed % 3, [(2, 24, 4, 10), (6, 6, 3, 2), (6,), (2, 12, 4, 10)]
    deformed = [draw(*shape, seed=seed) for shape in shapes]
    return [
        (lambda x: ops.roi_align(x, regions, (2, 3), 0.5, samples, aligned=seed % 2 == 0), []),
        (lambda x: ops.roi_pool(x, regions, (2, 3), 0.5), []),
        (lambda x: ops.ps_roi_align(x, regions, (2, 3), 0.5, samples), []),
        (lambda x: ops.ps_roi_pool(x, regions, (2, 3), 0.5), []),
        (lambda x, *rest: ops.deform_conv2d(x, *rest[:3], (2, 1), (1, 2), (1, 3), rest[3]), deformed),
        (lambda x, *rest: ops.deform_conv2d(x, *rest, None, (2, 1), (1, 2), (1, 3)), deformed[:2]),
        (lambda x: x.flatten()[ops.batched_nms(regions[:, 1:], x.flatten()[:6], regions[:, 0].long(), 0.1)], []),
    ]


@pytest.mark.parametrize("seed", range(6))
def test_values_and_gradients_are_torchvisions(seed):
    ops = pytest.importorskip("torchvision.ops")
    for function, more in calls_of_torchvision(ops, seed):

        def with_gradients(*operands, function=function):
            operands = [operand.detach().requires_grad_() for operand in operands]
            result = function(*operands)
            return result, *torch.autograd.grad(result.square().mean(), operands)

        operands = [draw(2, 12, 7, 9, seed=seed), *more]
        program = mt.trace(metatensor.torch.function(with_gradients), *operands)
        ours = program.run(*[operand.numpy() for operand in operands], executor="numpy")
        for own, other in zip(ours, with_gradients(*operands), strict=True):
            assert_close(own, other)
