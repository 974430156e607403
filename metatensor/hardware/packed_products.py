"""How long a product takes whose kernel reads a quantised weight as it is packed, such as Marlin or an FP8 product."""

from __future__ import annotations

from ..core.cards import Card
from ..core.layout import Layout
from ..core.memory_annotations import PackedOperand
from ..core.tape import Call
from . import efficiencies, work
from .timing import CallTime, call_time


def product_dtype(wanted: str, card: Card) -> str:
    """The key of the rate at which a card multiplies. One without FP8 expands the weights to 16 bits as it reads."""
    return wanted if wanted in card.flops else "float16"


def packed_product_time(call: Call, flops: int, weight: Layout, operand: PackedOperand, card: Card) -> CallTime:
    """For a call with plain numbers for its sizes, in which the dense `weight` stands for the packed one."""
    assert card.bandwidth is not None
    shares, dense = efficiencies.ARCHITECTURES[efficiencies.architecture_of(card)], call_time(call, flops, card)
    # A grouped product reads only some of its experts.
    others = sum(map(work.span, work.tensors_of(call))) - work.span(weight)
    dense_bytes = max(work.bytes_moved(call) - others, 0)
    nbytes = others + dense_bytes * operand.bytes_per_weight / weight.dtype.itemsize
    rate = card.flops.get(product_dtype(operand.product_dtype or str(weight.dtype), card), card.flops["float32"])
    seconds = max(nbytes / (card.bandwidth * shares.memory), flops / (rate * shares.products))
    # An input that is quantised too takes a kernel of its own.
    return CallTime(dense.host * (2 if operand.product_dtype else 1), min(seconds, dense.device))
