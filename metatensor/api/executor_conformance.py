"""Comparing an executor with the NumPy one, for the authors of executors."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from ..executors.arrays import to_numpy
from ..executors.discovery import find_executor
from ..executors.interpreter import can_run
from ..executors.protocol import Executor
from ..tensor import creation, losses, shaping
from ..tensor.layers import activations, convolution, normalization, pooling
from ..tensor.specs import spec
from .program import trace


def _writes_through_a_view(x: Any, y: Any) -> Any:
    copy = x.clone()
    copy[:, 1:3].mul_(y[:, :2])
    return copy


_PROGRAMS: dict[str, Callable[[Any, Any], Any]] = {
    "arithmetic": lambda x, y: (x + y * 2 - x / (y.abs() + 1)).clamp(-2, 2),
    "functions": lambda x, y: x.exp().log1p() + y.tanh() * x.sigmoid() + (y * y).sqrt(),
    "activations": lambda x, y: x.relu() + activations.gelu(y) + activations.silu(x),
    "comparisons": lambda x, y: x.where(x > y, y),
    "casts": lambda x, y: (x * 4).long().double() + y,
    "products": lambda x, y: x @ y.T,
    "batched products": lambda x, y: x.view(-1, 2, 3) @ y.view(-1, 3, 2),
    "reductions": lambda x, y: x.sum(0) + y.mean(0) * x.amax(0),
    "softmax and norms": lambda x, y: normalization.layer_norm(x.softmax(-1) + y, 6),
    "views": lambda x, y: x.T[1::2].expand(2, -1, -1) + 0,
    "aliasing": _writes_through_a_view,
    "joining": lambda x, y: shaping.cat([x, y.flip(0)], 1).cumsum(1),
    "indexing": lambda x, y: x[creation.arange(x.shape[0]), y.argmax(1)],
    "sorting": lambda x, y: x.sort(1).values,
    "sizes from values": lambda x, y: x[y > 0],
    "convolution": lambda x, y: pooling.max_pool1d(convolution.conv1d(x[:, None], y[:, None, :3], padding=1), 2),
    "losses": lambda x, y: losses.cross_entropy(x, y.argmax(1)),
}


def assert_executor_conforms(executor: str | Executor, more: Iterable[Callable[[Any, Any], Any]] = ()) -> list[str]:
    """Run small programs on `executor` and on NumPy, and fail where they differ.

    `more` adds functions of two float32[n, 6] MetaTensors. Returns the names of the programs for which the
    executor has every kernel; the others are passed over.
    """
    import numpy

    chosen, compared = find_executor(executor), []
    for name, function in [*_PROGRAMS.items(), *[(function.__name__, function) for function in more]]:
        program = trace(function, spec("float32[n, 6]"), spec("float32[n, 6]"))
        if all(can_run(chosen, node.call.operator) for node in program.nodes):
            compared.append(name)
            for rows in 1, 5:
                arrays = numpy.random.default_rng(rows).standard_normal((2, rows, 6), numpy.float32)
                expected, inputs = program.run(*arrays), arrays.copy()
                got = to_numpy(program.run(*inputs, executor=chosen, checking=True))
                numpy.testing.assert_allclose(got, expected, 1e-4, 1e-5, err_msg=name, strict=True)
                numpy.testing.assert_array_equal(inputs, arrays, f"{name} changed its inputs")
    if not compared:
        raise AssertionError(f"the {chosen.name} executor can run none of the programs")
    return compared
