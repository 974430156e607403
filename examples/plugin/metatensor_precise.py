"""An executor that multiplies matrices in float64, and an operator of its own."""

import numpy as np

import metatensor as mt
from metatensor.executors import NumpyExecutor
from metatensor.rules import fresh, require


@mt.rule("running_mean")
def running_mean(input: mt.Layout) -> mt.Layout:
    require(input.ndim == 1, "the input must be a vector, not have shape {}", list(input.shape))
    return fresh(input, input.shape)


def product(out, left, right):
    return left.astype(np.float64) @ right.astype(np.float64)


KERNELS = {"mm": product, "bmm": product, "running_mean": lambda out, x: x.cumsum() / np.arange(1, len(x) + 1)}


class PreciseExecutor(NumpyExecutor):
    name = "precise"

    def kernel(self, operator):
        return KERNELS.get(operator) or super().kernel(operator)
