"""How long a server's kernels take when they are replayed from a CUDA graph.

`python -m benchmarks.serving_kernels --fit` finds the constants from the times of vLLM's kernels that NVIDIA publishes
in ai-dynamo/aiconfigurator.
"""

from __future__ import annotations

from math import hypot, log2
from typing import NamedTuple

from ..core.cards import Card
from ..core.servers import AllReduce, Attention, Kernel, Pointwise, Product
from . import efficiencies
from .packed_products import product_dtype
from .timing import link_rate


class Batch(NamedTuple):
    """One step's work: `new` tokens for each of the `sequences`, after `cached` ones."""

    sequences: int
    new: int
    cached: int


class Work(NamedTuple):
    """What a kernel does in one step. `kind` is a key of `RATES`, and `dtype` one of a card's rates."""

    kind: str
    nbytes: float
    flops: float = 0
    dtype: str = "bfloat16"
    # How many times it pays the least time of its kind.
    rounds: float = 1


class Rates(NamedTuple):
    """A kernel's least microseconds, and the shares that it reaches of the stated rates for bytes and for FLOPs."""

    least: float
    moving: float
    computing: float


# A kind that was not measured on a family of cards takes Hopper's rates.
RATES = {
    "8-bit attention": {
        "Ada": Rates(9.6, 1.00, 0.39),
        "Hopper": Rates(12.9, 0.44, 1.00),
        "Blackwell": Rates(10.2, 0.79, 0.24),
    },
    "8-bit experts": {
        "Ada": Rates(1.5, 0.88, 0.47),
        "Hopper": Rates(45.2, 1.00, 0.29),
        "Blackwell": Rates(30.5, 1.00, 0.17),
    },
    "8-bit product": {
        "Ada": Rates(2.0, 0.72, 0.47),
        "Hopper": Rates(7.6, 0.88, 0.50),
        "Blackwell": Rates(8.0, 0.86, 0.46),
    },
    "all-reduce": {
        "Ampere": Rates(2.4, 0.80, 0.60),
        "Ada": Rates(4.0, 0.17, 0.60),
        "Hopper": Rates(1.9, 0.88, 0.60),
        "Blackwell": Rates(3.2, 0.75, 0.60),
    },
    "decoding attention": {
        "Ampere": Rates(16.9, 0.88, 0.16),
        "Ada": Rates(9.1, 1.00, 1.00),
        "Hopper": Rates(11.4, 0.83, 0.33),
        "Blackwell": Rates(9.3, 0.92, 0.13),
    },
    "experts": {
        "Ampere": Rates(31.7, 1.00, 0.34),
        "Ada": Rates(1.5, 0.87, 0.54),
        "Hopper": Rates(37.1, 1.00, 0.49),
        "Blackwell": Rates(19.1, 1.00, 0.37),
    },
    "packed experts": {
        "Ada": Rates(3.8, 1.00, 0.49),
        "Hopper": Rates(34.6, 1.00, 0.39),
        "Blackwell": Rates(17.9, 1.00, 0.20),
    },
    "product": {
        "Ampere": Rates(5.7, 0.78, 0.83),
        "Ada": Rates(1.5, 0.83, 0.65),
        "Hopper": Rates(3.7, 0.90, 0.84),
        "Blackwell": Rates(3.6, 0.82, 0.75),
    },
    "prompt attention": {
        "Ampere": Rates(10.8, 0.35, 0.52),
        "Ada": Rates(8.2, 0.82, 0.44),
        "Hopper": Rates(13.8, 0.23, 0.53),
        "Blackwell": Rates(11.4, 0.15, 0.39),
    },
    "short window": {
        "Ada": Rates(10.3, 1.00, 0.03),
        "Hopper": Rates(13.7, 0.53, 0.06),
        "Blackwell": Rates(9.5, 0.75, 0.05),
    },
    "latent attention": {
        "Ada": Rates(74.0, 0.85, 0.12),
        "Hopper": Rates(70.0, 0.84, 0.88),
        "Blackwell": Rates(15.1, 0.67, 1.00),
    },
}
# Tensor cores multiply tiles of about so many tokens, and attention goes through its positions in such tiles.
_TOKEN_TILE, _POSITION_TILE = 64, 128


def measured_family(card: Card) -> str:
    """The key in `RATES` of the measured cards that are most like this one."""
    major, _ = card.capability
    if major in (9, 10):
        return "Hopper" if major == 9 else "Blackwell"
    return "Ampere" if card.capability in ((7, 0), (8, 0)) else "Ada"


def kernel_seconds(kernel: Kernel, batch: Batch, card: Card) -> float:
    """The time of one kernel in a step."""
    work = work_of(kernel, batch, card)
    by_family = RATES["product" if work.kind == "pointwise" else work.kind]
    return seconds_at(by_family.get(measured_family(card)) or by_family["Hopper"], work, card)


def seconds_at(rates: Rates, work: Work, card: Card) -> float:
    """A roofline with a round corner, since moving and computing overlap only in part."""
    assert card.bandwidth is not None
    bandwidth = link_rate(card) if work.kind == "all-reduce" else card.bandwidth
    flop_rate = card.flops.get(work.dtype) or card.flops.get("float16") or card.flops["float32"]
    if measured_family(card) == "Ada":
        # The measured card is an L40S. A GeForce card comes nearer to its stated rate.
        shares = efficiencies.ARCHITECTURES
        flop_rate *= shares[efficiencies.architecture_of(card)].products / shares["workstation"].products
    moving, computing = work.nbytes / (bandwidth * rates.moving), work.flops / (flop_rate * rates.computing)
    return work.rounds * rates.least * 1e-6 + hypot(moving, computing)


def work_of(kernel: Kernel, batch: Batch, card: Card) -> Work:
    """The bytes and FLOPs of a kernel in a step, with the tiles that it computes in vain."""
    tokens = batch.sequences * batch.new
    match kernel:
        case Product():
            return _product_work(kernel, batch.sequences if kernel.is_head else tokens, card)
        case Attention():
            return _attention_work(kernel, batch)
        case AllReduce(ranks=ranks):
            return Work("all-reduce", 2 * tokens * kernel.token_bytes * (ranks - 1) / ranks, rounds=1 + log2(ranks))
        case Pointwise():
            return Work("pointwise", tokens * kernel.token_bytes + batch.sequences * kernel.sequence_bytes)


def _product_work(product: Product, tokens: int, card: Card) -> Work:
    dtype = product_dtype(product.dtype, card)
    # Tokens are taken to choose their experts evenly and independently.
    reached = product.experts * (1 - (1 - product.active / product.experts) ** tokens)
    rows = tokens * product.active + reached * _TOKEN_TILE / 2
    kind = "product" if product.experts == 1 else "experts"
    if dtype in ("float8", "int8"):
        kind = f"8-bit {kind}"
    elif product.experts > 1 and product.weight_bytes < 1.5 * product.weights:
        kind = "packed experts"
    return Work(kind, reached * product.weight_bytes + tokens * product.token_bytes, 2 * rows * product.weights, dtype)


def _attention_work(attention: Attention, batch: Batch) -> Work:
    sequences, new, cached = batch
    window = attention.window or cached + new
    positions = min(cached + new, window + new) + _POSITION_TILE
    nbytes = sequences * (positions * attention.position_bytes + new * attention.token_bytes)
    if new == 1:
        return Work(_decoding_kind(attention), nbytes, decoding_flops(attention, batch))
    scores = _causal_scores(cached + new, window) - _causal_scores(cached, window) + new * _POSITION_TILE
    return Work("prompt attention", nbytes, sequences * scores * attention.prompt_flops)


def _decoding_kind(attention: Attention) -> str:
    if attention.decoding_flops != attention.prompt_flops:
        return "latent attention"
    if attention.window is not None and attention.window <= _POSITION_TILE:
        return "short window"
    return "8-bit attention" if attention.has_narrow_cache else "decoding attention"


def _causal_scores(length: int, window: int) -> int:
    """The positions that all tokens of a sequence attend to, added up."""
    growing = min(length, window)
    return growing * (growing + 1) // 2 + (length - growing) * window


def decoding_flops(kernel: Kernel, batch: Batch) -> int:
    """The useful FLOPs of a kernel in a step that has one new token for each sequence."""
    if isinstance(kernel, Product):
        return 2 * batch.sequences * kernel.weights * kernel.active
    if isinstance(kernel, Attention):
        return batch.sequences * min(batch.cached + 1, kernel.window or batch.cached + 1) * kernel.decoding_flops
    return 0
