"""transformers' choice of a kernel for a mixture of experts, on a modelled GPU and for a symbolic number of tokens.

Its `auto` implementation copies each token's experts (`batched_mm`) while it reckons that to be quicker than sorting
the tokens (`grouped_mm`). It reckons with the card's bandwidth, which it reads from the driver and keeps for good, and
with a power of the number of tokens, which would pin that size. We give it the modelled card, and ask it at plain
numbers where its answer changes.
"""

from __future__ import annotations

import sys
from bisect import bisect_left
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ... import transformers_private
from ...hardware.cards import current_card
from ...runtime.patching import Patch
from ...tracing.dispatch import current
from ..engine.conversion import is_on_modelled_gpu

LIBRARY = "transformers.integrations.moe"
# More tokens than any choice of `batched_mm` is made for.
_MANY_TOKENS = 1 << 40


def patches() -> list[Patch]:
    """Patch transformers' choice of kernel and its entry for CUDA, as far as this release has them."""
    library, name = sys.modules[LIBRARY], "get_best_experts_implementation"
    found = [Patch(library, name, _best_implementation)] if hasattr(library, name) else []
    table = getattr(library, transformers_private.DEVICE_STRATEGIES, None)
    return found if table is None else [*found, Patch(table, "cuda", _describe_card)]


def _describe_card(original: object, device: torch.device) -> tuple[float, bool]:
    """Return the bandwidth, and whether one kernel multiplies all groups."""
    card = current_card()
    return card.bandwidth or 0, card.capability[0] in (9, 10)


def _best_implementation(original: Callable[..., str], experts: Any, hidden_states: Tensor, top_k_index: Tensor) -> str:
    if not is_on_modelled_gpu(hidden_states):
        return original(experts, hidden_states, top_k_index)

    def is_grouped(tokens: int) -> bool:
        states = SimpleNamespace(shape=(tokens,), requires_grad=hidden_states.requires_grad)
        return original(experts, states, top_k_index) == "grouped_mm"

    assume = current().memory.assume
    # The kernels for quantised experts never copy them.
    if hasattr(experts, "packings") or is_grouped(1):
        assume("Experts run as transformers' grouped_mm, whose memory is the same for every routing.")
        return "grouped_mm"
    first_grouped = bisect_left(range(_MANY_TOKENS), True, lo=1, key=is_grouped)
    assume(
        f"Experts run as transformers picks on this card: as grouped_mm from {first_grouped:,} tokens on, and below "
        "that as batched_mm, which copies each token's experts. The memory of each is the same for every routing."
    )
    return "grouped_mm" if hidden_states.shape[0] >= first_grouped else "batched_mm"
