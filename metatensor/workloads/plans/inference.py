"""The ways to make inference or serving fit: a server's settings, narrower weights or cache, or more cards."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ...api.memory import Memory
from ...api.program import graph_of
from ...core.cards import Card
from ...core.memory_annotations import KV_CACHE
from ...core.servers import ServerSettings
from .results import Option
from .trials import Trials, Variant
from .weights import WeightTotals, half_dtype, weights_of

_MOST_CARDS = 16
_SMALL_CHUNK = 512


def inference_options(asked: Variant, memory: Memory, card: Card, trials: Trials) -> list[Option]:
    """Find the options that fit, for an inference step that does not fit as it was asked."""
    weights = weights_of(memory)
    narrowed = list(_narrower_weights(asked, card, weights))
    if server := graph_of(memory.program).memory.server:
        found = _serving_options(asked, server.settings, narrowed, memory, weights, trials)
    else:
        found = [option for variant in narrowed if (option := trials.fitting(variant))]
    counts = [count for power in range(1, 5) if (count := asked.cards << power) <= _MOST_CARDS]
    least_bytes = weights.nbytes + memory.at(**asked.sizes).by_kind[KV_CACHE] * asked.cards
    enough = [count for count in counts if least_bytes / count < card.usable_bytes]
    spread = [asked.changed("tensor parallel", tensor_parallel=count) for count in enough]
    return found + _first_that_fits(spread, trials)


def _first_that_fits(variants: Iterable[Variant], trials: Trials) -> list[Option]:
    option = next(filter(None, map(trials.fitting, variants)), None)
    return [] if option is None else [option]


def _narrower_weights(variant: Variant, card: Card, weights: WeightTotals) -> Iterator[Variant]:
    if weights.are_float32:
        half = half_dtype(card)
        variant = variant.changed(f"{half} weights", alters=True, dtype=half, autocast=None)
        yield variant
    if weights.are_dense:
        # Ada was the first to multiply in FP8. A server keeps such weights packed from Turing on.
        has_fp8 = card.capability >= ((7, 5) if variant.request.serve else (8, 9))
        for method in "fp8" if has_fp8 else "int8", "awq":
            yield variant.changed(f"{method} weights", alters=True, quantize=method)


def _serving_options(
    asked: Variant,
    settings: ServerSettings,
    narrowed: list[Variant],
    memory: Memory,
    weights: WeightTotals,
    trials: Trials,
) -> list[Option]:
    """Each form of the weights with the fewest further changes that make it fit, and then fewer sequences."""
    at, rows = memory.at(**asked.sizes), _rows_name(memory)
    sequences = asked.sizes[rows] if rows else 1
    # By its name, such as fp8 or int8, since a plan from the cache does not import PyTorch.
    is_narrow = "8" in str(asked.request.cache_dtype)
    can_narrow_cache = bool(at.cache_bytes_per_token) and not is_narrow

    def with_fp8_cache(variant: Variant) -> list[Variant]:
        return [variant.changed("fp8 cache", alters=True, cache_dtype="fp8")] if can_narrow_cache else []

    found = []
    # Where the weights alone are too large, no setting of the server helps.
    if weights.nbytes / asked.cards < at.capacity:
        found += _first_that_fits(_tightened(asked, settings, sequences), trials)
        for narrower in with_fp8_cache(asked):
            found += _first_that_fits([narrower, *_tightened(narrower, settings, sequences)], trials)
    for narrow in narrowed:
        ladder = [narrow, *with_fp8_cache(narrow)]
        found += _first_that_fits([*ladder, *_tightened(ladder[-1], settings, sequences)], trials)
    if rows and (most := memory.fit(asked.sizes, gpu=asked.request.gpu, vary=rows).largest) and most < sequences:
        fewer = replace(asked.changed(f"{rows}={most} at once", alters=True), sizes={**asked.sizes, rows: most})
        found += _first_that_fits([fewer], trials)
    return found


def _tightened(variant: Variant, settings: ServerSettings, sequences: int) -> list[Variant]:
    """The variant with less room for work, if there is any to give up. That does not change what is generated."""
    tight = variant
    if settings.chunk > _SMALL_CHUNK:
        tight = tight.changed(f"chunks of {_SMALL_CHUNK}", chunk=_SMALL_CHUNK)
    if settings.sampled > sequences:
        tight = tight.changed(f"{sequences} sampled at once", sampled=sequences)
    return [] if tight == variant else [tight]


def _rows_name(memory: Memory) -> str | None:
    """The size that counts the sequences, unless the input has a plain number there."""
    graph = graph_of(memory.program)
    name = str(graph.user_inputs[0].value.shape[0])
    return name if name in graph.size_names else None
