"""What a `quantization_config` comes to for one model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from ...core.cards import Card
from .formats import Format
from .weights import LayerKind, Weight, float32_modules, output_layers

FUSED_PRODUCTS = (
    "A product whose input is not quantised has room for a dense copy of its weight. Outside training, it is timed as "
    "a fused kernel such as Marlin."
)


@dataclass(frozen=True)
class Loading:
    """What a method's choices depend on beside its config."""

    model: nn.Module
    weights: Sequence[Weight]
    # The dtype of most of the model's weights.
    dtype: torch.dtype
    on_gpu: bool
    # None if the model stays on the CPU, or no card was chosen.
    card: Card | None
    # Whether to do just what transformers does, even where servers keep more of the weights packed.
    in_transformers: bool
    # Whether vLLM loads it, which has kernels for older cards than transformers has.
    in_server: bool = False

    def skipping(self, patterns: Sequence[str]) -> Callable[[Weight], bool]:
        """A test for what stays dense: embeddings, these patterns, and the output layers."""
        outputs = output_layers(self.model)
        patterns = [*patterns, *float32_modules(self.model)]
        return lambda weight: (
            weight.kind is LayerKind.EMBEDDING or weight.names[0] in outputs or weight.is_named_by(patterns)
        )


@dataclass(frozen=True)
class Method:
    """One library's treatment of a model."""

    # Such as "AWQ (4 bits, groups of 128)".
    title: str
    # None for a weight that stays dense.
    format_of: Callable[[Weight], Format | None]
    # What is taken of its kernels and its loader.
    assumptions: Sequence[str] = ()
    # Why the loader expands all the weights, if it does.
    expanded_because: str | None = None
    # The dtype to which the loader converts the dense weights, if any.
    dtype: torch.dtype | None = None
    # Whether its kernels have a backward pass, which adapters need.
    has_backward: bool = True
    # What transformers sets on a model that it loaded this way, and peft reads.
    attributes: Mapping[str, object] = field(default_factory=dict)


def too_old(loading: Loading, capability: tuple[int, int]) -> str | None:
    """Why the loader has no kernels here, if they need this compute capability and the card has less."""
    if loading.card is None or loading.card.capability >= capability:
        return None
    needed, has = ("{}.{}".format(*version) for version in (capability, loading.card.capability))
    return f"its kernels need compute capability {needed}, and the {loading.card.name} has {has}"
