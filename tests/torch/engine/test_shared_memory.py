"""Tensors that share memory with NumPy arrays give eager's values, or are undecided."""

import numpy as np
import pytest
import torch

import metatensor as mt
from metatensor.torch import function

X = torch.arange(4.0)


def write_through_numpy(x):
    t = torch.zeros(4)
    t.numpy()[1:] = 5
    return x + t


def write_after_numpy(x):
    t = torch.zeros(4)
    array = t.numpy()[:2]
    t += 1
    return x + float(array.sum())


def write_after_from_numpy(x):
    array = np.zeros(4, "f4")
    y = x + torch.from_numpy(array)
    array += 1
    return y


def write_through_as_tensor(x):
    array = np.zeros(4, "f4")
    torch.as_tensor(array).add_(1)
    return x + float(array.sum())


ARRAY = np.zeros(4, "f4")
TENSOR = torch.from_numpy(ARRAY)


def write_to_a_global(x):
    y = x + TENSOR
    ARRAY[:] += 1
    return y


def write_to_copies(x):
    array = np.ones(4, "f4")
    y = x + torch.tensor(array).add_(1) + torch.from_numpy(array).double().mul_(2)
    return y + torch.from_numpy(array)


def write_when_the_other_side_is_gone(x):
    t = torch.ones(4)
    total = float(t.numpy().sum())
    t += 1
    array = (t * 2).numpy()
    array += 1
    return x + t + total + float(array.sum())


@pytest.mark.parametrize(
    "call", [write_through_numpy, write_after_numpy, write_after_from_numpy, write_through_as_tensor, write_to_a_global]
)
def test_a_write_that_one_side_would_miss_is_undecided(call):
    assert mt.check(function(call), X).verdict == "undecided"
    with pytest.raises(mt.UndecidedError, match=r"(?s)share memory.*test_shared_memory"):
        mt.trace(function(call), X)


@pytest.mark.parametrize("call", [write_to_copies, write_when_the_other_side_is_gone])
def test_other_writes_are_traced(call):
    np.testing.assert_array_equal(mt.trace(function(call), X).run(X), call(X))
