"""The scratch memory of the CPU's convolutions, with one thread and AVX2."""

from __future__ import annotations

from collections.abc import Sequence

from metatensor.core.devices import CPU
from metatensor.core.layout import Layout
from metatensor.symbolic import (
    Size,
)

_BLOCK = 8


def convolution_workspace(
    input: Layout,
    weight: Layout,
    output: Layout,
    groups: Size,
    onednn: bool,
    memory_format: str,
    stride: Sequence[Size],
    padding: Sequence[Size],
    transposed: bool,
    gradients: Sequence[bool] | None = None,
) -> None:
    if input.device != CPU:
        return
