"""Idioms that turn a size into something else and back, and must leave it free."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import metatensor as mt
from metatensor.torch import function
from tests.memory_oracle import real_peak


def count_of_a_shape(x):
    return x.reshape(x.shape[0], x.shape[1:].numel()) / torch.Size(list(x.shape)).numel()


def shape_through_a_tensor(x):
    rows, columns = torch.tensor(x.shape).tolist()
    return x.reshape(columns, torch.tensor(rows).item()) * 2


def padding_from_tensors(x):
    missing = torch.tensor([2 * x.shape[1] - x.shape[1] // 2])
    return F.pad(x, [missing // 2, missing - missing // 2])


def arithmetic_on_a_shape(x):
    halves = torch.div(3 * torch.tensor(x.shape) + 1, 2, rounding_mode="floor")
    return x.new_ones(int(halves[1]), (7 - halves % 3)[0].item()) * x.sum()


def shape_that_is_written_to(x):
    shape = torch.tensor(x.shape)
    shape[0] = 5
    return x.new_ones(shape.tolist()) * x.sum()


def all_but_the_diagonal(x):
    return (x @ x.T).masked_select(~torch.eye(x.shape[0], dtype=torch.bool)).repeat(64)


def bits_of_the_largest(x):
    bits = math.ceil(math.log2(float(x.abs().max()) + 1))
    return x * bits


def windows_counted_in_floats(x):
    return x.new_ones(int((x.shape[1] - 1) / 3 + 1)) * F.pad(x, [0, 2])[:, : x.shape[1] : 3]


def message_made_beforehand(x):
    error = ValueError("%d rows are too many" % x.shape[0])  # noqa: UP031
    if x.ndim > 2:
        raise error
    return x * 2


IDIOMS = [
    bits_of_the_largest,
    windows_counted_in_floats,
    message_made_beforehand,
    count_of_a_shape,
    shape_through_a_tensor,
    padding_from_tensors,
    arithmetic_on_a_shape,
    shape_that_is_written_to,
    all_but_the_diagonal,
]


@pytest.mark.parametrize("idiom", IDIOMS)
def test_sizes_stay_free(idiom):
    report = mt.check(function(idiom), mt.spec("float32[n, m]"))
    assert report.verdict == "ok" and not report.constraints
    for shape in (1, 1), (3, 8), (10, 5):
        x = torch.rand(shape)
        np.testing.assert_allclose(report.all_paths().run(x), idiom(x), rtol=1e-5)


@pytest.mark.parametrize("idiom", IDIOMS)
def test_the_peak_is_eagers(idiom):
    at = mt.estimate_memory(function(idiom), mt.spec("float32[n, m]")).at(n=20, m=300)
    assert at.peak == pytest.approx(real_peak(idiom, torch.rand(20, 300)), rel=0.01)


def test_a_shape_that_went_through_a_tensor_is_a_formula():
    program = mt.trace(function(padding_from_tensors), mt.spec("float32[n, m]"))
    assert program._graph.symbols.keys() == {"n", "m"}


class Pruned(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.kept, self.pool = torch.nn.Parameter(torch.tensor([1.0, 0, 1])), F.avg_pool2d

    def forward(self, x):
        channels = np.argwhere(self.kept.detach().numpy())[:, 0]
        return self.pool(x[:, channels], x.shape[2:])


def test_an_array_from_a_tensor_indexes_and_a_held_function_takes_sizes():
    model, x = Pruned(), torch.rand(2, 3, 5, 7)
    report = mt.check(model, mt.spec("float32[n, 3, h, w]"))
    assert report.ok
    np.testing.assert_allclose(report.all_paths().run(x), model(x), rtol=1e-5)


class NotSquareError(ValueError):
    def __init__(self, shape):
        super().__init__(f"{shape} is no square")


def test_an_exception_of_the_models_own_may_show_sizes():
    def symmetric(x):
        if x.shape[0] != x.shape[1]:
            raise NotSquareError(x.shape)
        return x + x.T

    report = mt.check(function(symmetric), mt.spec("float32[n, m]"))
    assert report.ok and [report.holds(n=3, m=m) for m in (3, 90)] == [True, False]


def test_a_write_reaches_a_view_that_was_transposed_in_place():
    def gradient(x):
        leaf = x.detach().requires_grad_()
        swapped = (leaf * 2)[:, 1:]
        swapped.transpose_(0, 1)
        swapped[2].mul_(3)
        return torch.autograd.grad(swapped.square().sum(), leaf)[0]

    x = torch.rand(2, 5)
    np.testing.assert_allclose(mt.trace(function(gradient), mt.spec("float32[n, 5]")).run(x), gradient(x), rtol=1e-5)


def test_edges_that_point_past_the_nodes_do_not_hold():
    def neighbours(nodes, edges):
        return nodes[edges.nonzero()[:, 1]]

    with pytest.raises(IndexError):
        neighbours(torch.rand(2, 3), torch.rand(2, 4))
    report = mt.check(function(neighbours), mt.spec("float32[n, 3]"), mt.spec("float32[n, 4]"))
    assert [report.holds(n=n) for n in (2, 4)] == [None, True]
