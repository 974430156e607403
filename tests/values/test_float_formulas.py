"""Sizes that pass through small tensors and NumPy's scalars come out as formulas, with eager's values."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import metatensor as mt
import metatensor.numpy
import metatensor.torch
from metatensor.symbolic import substitute


def table(h, w):
    return torch.tensor([[h, 2, w], [3, h + w, h // 2]])


THROUGH_TENSORS = [
    lambda h, w: table(h, w).t().tolist(),
    lambda h, w: table(h, w).prod(0).tolist(),
    lambda h, w: table(h, w).sum(1, keepdim=True).tolist(),
    lambda h, w: table(h, w)[:, 1:].amax(-1).tolist(),
    lambda h, w: table(h, w)[0].cumsum(0).tolist(),
    lambda h, w: table(h, w).flatten()[1::2].min().item(),
    lambda h, w: torch.stack([torch.tensor([h, 1]), torch.tensor([w, h])], 1).flip(0).tolist(),
    lambda h, w: F.pad(torch.tensor([h * w]).repeat_interleave(torch.tensor([2])).cumsum(0).int(), (1, 0)).tolist(),
]
THROUGH_NUMPY = [
    lambda h, w: int(np.ceil(0.3 * h)),
    lambda h, w: int(np.floor(np.sqrt(h * w)) - 1),
    lambda h, w: np.ceil(np.log2(h) / 2).astype(int).item(),
    lambda h, w: int(np.rint(np.maximum(h / 2, 1.5) * w)),
    lambda h, w: int(np.prod((h, w, 2))),
]


@pytest.mark.parametrize("function", [*THROUGH_TENSORS, *THROUGH_NUMPY])
def test_the_number_is_a_formula_in_the_sizes(function):
    mark = metatensor.torch.function if function in THROUGH_TENSORS else metatensor.numpy.function
    program = mt.trace(mark(lambda x: function(*x.shape)), mt.spec("float32[h, w]"))
    formulas = np.array(program.outputs, object).ravel()
    for h, w in (1, 1), (5, 2), (10, 16), (33, 7):
        assert [substitute(formula, {"h": h, "w": w}) for formula in formulas] == np.ravel(function(h, w)).tolist()
