"""How vLLM divides a card's memory. Each rule names the file in that project's source from which it was read."""

from __future__ import annotations

from ..core.cards import Card
from ..core.servers import Server, ServerSettings
from .allocator_settings import MIB

VLLM = "vLLM 0.36"
_GIB = 1024 * MIB
# The positions in a page of the cache (config/cache.py). Beside latent attention, a page that must hold a recurrent
# state grows in larger steps (platforms/interface.py).
PAGE, _LATENT_PAGE = 64, 128
# With prefix caching, a sequence has its running state and the last one that was cached (MambaManager).
STATES_PER_SEQUENCE = 2
# v1/worker/extensible_kv_cache.py
_LEAST_MARGIN, _MARGIN_SHARE = _GIB, 0.75
# model_executor/layers/attention/mla_attention.py
_MOST_EXPANDED_POSITIONS = 64 * 1024
# envs.py
_FLASHINFER_WORKSPACE = 394 * MIB
# vLLM measures its graphs, so its source has no figure. With this allowance for each layer in each graph, they come to
# the 0.2 GiB that the development logs in benchmarks/serving_logs.toml state.
_GRAPH_LAYER_BYTES = 64 * 1024
_LARGEST_GRAPH, _LARGEST_BLACKWELL_GRAPH = 512, 8192


def settings_for(
    card: Card | None, chunk: int | None = None, sampled: int | None = None, card_share: float | None = None
) -> ServerSettings:
    """Fill in the defaults of `vllm serve` (engine/arg_utils.py). Without a card, they are those of a small one."""
    usual_chunk, usual_sampled = 2048, 256
    if card is not None and card.usable_bytes >= 160 * _GIB:
        usual_chunk, usual_sampled = 16384, 1024
    # The A100 and the GB10 have the memory, and not the speed.
    elif card is not None and card.usable_bytes >= 70 * _GIB and card.capability not in ((8, 0), (12, 1)):
        usual_chunk, usual_sampled = 8192, 1024
    chunk = chunk or usual_chunk
    return ServerSettings(chunk, sampled or min(usual_sampled, chunk), card_share or 1.0)


def served_dtype(checkpoint_dtype: str, card: Card) -> str:
    """The dtype in which a checkpoint is served unless one is asked for (config/model.py)."""
    preferred = "bfloat16" if card.capability >= (8, 0) else "float16"
    return "float16" if checkpoint_dtype == "float16" else preferred


def margin_bytes(server: Server, card: Card) -> int:
    """What stays free on the card, whatever the server's share."""
    # Work whose margin is over half of the card does not fit in the other half, so the verdict is the same.
    return max(_LEAST_MARGIN, min(int(server.transient_bytes * _MARGIN_SHARE), card.usable_bytes // 2))


def largest_graph(card: Card, settings: ServerSettings) -> int:
    """The most tokens in a step that runs from a CUDA graph (config/vllm.py, platforms/cuda.py)."""
    most = _LARGEST_BLACKWELL_GRAPH if card.capability[0] == 10 else min(_LARGEST_GRAPH, 2 * settings.sampled)
    return min(most, settings.chunk)


def graph_bytes(card: Card, settings: ServerSettings, layers: int, activation_bytes: int) -> int:
    """The CUDA graphs and their pool, which holds the largest one's part of a chunk's `activation_bytes`."""
    largest = largest_graph(card, settings)
    sizes = [size for size in (1, 2, 4, *range(8, 256, 8), *range(256, _LARGEST_GRAPH + 1, 16)) if size <= largest]
    # Each size has a graph for any step, and another for pure decoding if so many sequences can run.
    count = len(sizes) + sum(size <= settings.sampled for size in sizes)
    return count * layers * _GRAPH_LAYER_BYTES + activation_bytes * largest // settings.chunk


def attention_workspace_bytes(card: Card, has_narrow_cache: bool) -> int:
    """FlashInfer's. It attends on a B200, and wherever FlashAttention cannot read an 8-bit cache."""
    major, _ = card.capability
    return _FLASHINFER_WORKSPACE if major == 10 or (has_narrow_cache and major >= 8 and major != 9) else 0


def expanded_positions(settings: ServerSettings, most_positions: int) -> int:
    """How many cached latents are expanded into keys and values at once, while a prompt is read."""
    return min(max(8 * most_positions, 4 * settings.sampled * PAGE), _MOST_EXPANDED_POSITIONS)


def page_for_state(state_bytes: int, position_bytes: int, is_latent: bool) -> int:
    """The positions in a page of a hybrid model, where a page of one layer must also hold one layer's state."""
    step = _LATENT_PAGE if is_latent else PAGE
    return step * max(-(-state_bytes // (step * position_bytes)), 1)


def padding_layers(counts: list[int]) -> list[int]:
    """The unused layers that fill each kind of layer up to whole groups of one size (v1/core/kv_cache_planning.py)."""
    if not counts:
        return []
    group = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
    return [-count % group for count in counts]
