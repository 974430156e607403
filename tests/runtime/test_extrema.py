"""`min` and `max` on counts and on the elements of tensors, against eager."""

import numpy as np
import pytest
import torch

import metatensor as mt
from metatensor.torch import function


def best_of_each_level(x):
    kept = []
    for level in range(8):
        scores = x[x > level / 8]
        kept.append(scores.topk(min(3, len(scores))).values)
    return torch.cat(kept)


def pasted(x):
    box = (x[:2] * 4).long()
    left, right = max(box[0], 0), min(box[0] + 3, x.shape[0])
    canvas = torch.zeros_like(x)
    canvas[left:right] = torch.arange(1.0, 4.0)[left - box[0] : right - box[0]]
    return canvas


def few_rounds(x):
    total = x.sum() if x.any() else x.mean()
    for step in range(min(x.shape[0], 4)):
        total = total + (1, 2, 3, 4)[step]
    return total


@pytest.mark.parametrize(("model", "most_paths"), [(best_of_each_level, 1), (pasted, 2), (few_rounds, 12)])
def test_the_sides_do_not_multiply_paths(model, most_paths):
    report = mt.check(function(model), mt.spec("float32[n]"))
    assert report.verdict == "ok" and report.path_count <= most_paths, str(report)
    for start, length in (-0.4, 2), (0.1, 3), (0.6, 4), (0.3, 9):
        x = torch.linspace(start, 1, length)
        np.testing.assert_allclose(report.program.run(x.numpy()), model(x).numpy(), rtol=1e-6)


def test_a_result_that_may_be_a_number_or_a_tensor_keeps_its_branch():
    def model(x):
        start = max(x.argmax() - 1, 0)
        return x[start:] * start.item()

    report = mt.check(function(model), mt.spec("float32[n]"))
    assert [branch.place.source for branch in report._found.value_branches] == ["start = max(x.argmax() - 1, 0)"]


def test_the_gradient_of_a_stretched_window_is_summed():
    def model(x):
        x = x.clone().requires_grad_()
        start, canvas = x.argmin(), torch.zeros_like(x)
        canvas[start:] = x[start : start + 1]
        return torch.autograd.grad(canvas.sum(), x)[0]

    report = mt.check(function(model), mt.spec("float32[n]"))
    assert report.verdict == "ok", str(report)
    x = torch.tensor([3.0, 1.0, 2.0, 5.0])
    np.testing.assert_allclose(report.program.run(x.numpy()), model(x).numpy())


def test_a_resize_by_the_smaller_of_two_ratios_needs_only_what_eager_does():
    def model(x):
        scale = min(8 / min(x.shape), 13 / max(x.shape))
        x = torch.nn.functional.interpolate(x[None, None], scale_factor=scale, recompute_scale_factor=True)
        return x if x.any() else -x

    def works(h, w):
        try:
            return model(torch.ones(h, w)) is not None
        except RuntimeError:
            return False

    report = mt.check(function(model), mt.spec("float32[h, w]"))
    assert report.verdict == "ok" and not any(needed.may_always_hold for needed in report.requirements), str(report)
    sizes = [(h, w) for h in (1, 2, 26, 27, 49) for w in (1, 2, 13, 14, 26, 27)]
    assert [report.holds(h=h, w=w) for h, w in sizes] == [works(h, w) for h, w in sizes]
