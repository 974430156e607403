"""A user's own subclasses of `torch.Tensor` inside a trace."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import metatensor as mt
from metatensor.torch import function

pytestmark = pytest.mark.filterwarnings("ignore")


class Doubled(torch.Tensor):
    """A user's own subclass: it stores half of its value."""

    def __new__(cls, half):
        made = torch.Tensor._make_wrapper_subclass(cls, half.shape, dtype=half.dtype, device=half.device)
        made.stored = half
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*tree_map_only(cls, lambda each: each.stored * 2, args), **(kwargs or {}))


def test_pytorch_subclasses_work_over_fake_tensors():
    x = torch.randn(3, 4)
    inside = mt.trace(function(lambda x: Doubled(x).sum(1) + 1), mt.spec("f32[n, 4]"))
    given = mt.trace(function(lambda x: x.sum(1) + 1), Doubled(x))
    for program in inside, given:
        np.testing.assert_allclose(program.run(x), Doubled(x).sum(1) + 1, 1e-5)
