"""Floating-point operations, as the rules of products, convolutions, attention and RNNs declare them."""

from __future__ import annotations

from ...core.tape import Call
from ...symbolic import Size


def flops(call: Call) -> Size:
    """A multiply and an add count as two. An operator that declares none counts as 0."""
    count = call.operator.flops
    return 0 if count is None else call.evaluate(count)
