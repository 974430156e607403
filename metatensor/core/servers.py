"""What a trace of an inference server leaves for the analyses: its settings, and the kernels of one of its steps.

A kernel is described by what it costs for each token, so one list serves a prompt's chunks and decoding alike.
"""

from __future__ import annotations

from typing import NamedTuple

from ..symbolic import Size


class Product(NamedTuple):
    """A linear layer, or a layer's experts."""

    module: str
    # The number of weights that a token meets in one expert, and their bytes with their scales.
    weights: int
    weight_bytes: int
    # What it reads and writes for each token.
    token_bytes: int
    # The dtype in which it multiplies, as a key of a card's rates.
    dtype: str
    # How many experts there are, and how many a token goes to.
    experts: int = 1
    active: int = 1
    # The output layer gets only the last token of each sequence.
    is_head: bool = False


class Attention(NamedTuple):
    """One layer's attention over the paged cache."""

    module: str
    # What the cache holds for each position, and what the queries and results take for each token.
    position_bytes: int
    token_bytes: int
    # For one token and one position, over all heads. Latent attention does more in decoding than for a prompt.
    decoding_flops: int
    prompt_flops: int
    window: int | None = None
    has_narrow_cache: bool = False


class Pointwise(NamedTuple):
    """A kernel that only moves bytes: fused norms and activations, the update of a recurrent state, or sampling."""

    module: str
    token_bytes: int
    sequence_bytes: int = 0


class AllReduce(NamedTuple):
    """The sum of the ranks' hidden states."""

    module: str
    token_bytes: int
    ranks: int


Kernel = Product | Attention | Pointwise | AllReduce


class ServerSettings(NamedTuple):
    """The arguments of `serve_step` of the same names, with the card's defaults filled in."""

    chunk: int
    sampled: int
    card_share: float


class Server(NamedTuple):
    """A server that holds `sequences` of `length` tokens."""

    settings: ServerSettings
    sequences: Size
    length: Size
    kernels: tuple[Kernel, ...]
    # How many kernels the model's own code launches in their place.
    eager_launches: int
    # The peak of the work on one chunk, above what stays allocated.
    transient_bytes: int
    # What its CUDA graphs take.
    graph_bytes: int
