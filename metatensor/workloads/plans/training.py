"""The ways to make a training step fit.

A recipe says what is kept on the card between steps: the precision, the optimizer, adapters and sharding. Within each,
smaller batches and checkpointing shrink the activations. A trace takes seconds for a large model, so a recipe whose
weights and state alone exceed the card is never traced, and one that has no room for the activations of a single row
is traced only with checkpointing. Compiling and offloading the activations come last, and only where the step misses
the card by less than they could save.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ...api.breakdown import Breakdown
from ...api.memory import Memory
from ...api.program import graph_of
from ...core.cards import Card
from ...core.memory_annotations import ACTIVATIONS, TEMPORARIES
from ...core.operators import Family
from ...hardware.overheads import bytes_beside_allocator
from ...symbolic import MetaTensorError
from .results import Option
from .trials import Trials, Variant
from .weights import half_dtype, weights_of

_LORA_RANK = 16
_MOST_CARDS = 1024
# How many numbers of cards are traced, from the fewest that could hold the weights and the state.
_DOUBLINGS = 3
# Adapters spare only the few tensors that a frozen layer need not save: at least this share of the activations stays.
_KEPT_ACTIVATIONS = 0.75
# With checkpointing, the peak holds about as much as this many blocks save. That decides only which trace comes first.
_BLOCKS_KEPT = 4
# The path of a block, such as `model.layers.7`.
_BLOCK = re.compile(r"([^.0-9][^.]*\.)*[0-9]+")
# A batch of one needs fewer copies than each row of a larger one, by up to this share.
_SPARED_BY_ONE_ROW = 0.1
# A fused loss is tried if the log-probabilities of the whole batch take more than this share of the card.
_LARGE_LOGITS = 0.01
# Compiling saves at most about this share of the activations and temporaries.
_SAVED_BY_COMPILING = 0.5
# A model with more operators in its steps is compiled block by block, which is scheduled in a fraction of the time.
_MOST_COMPILED_AT_ONCE = 2000
_FUSED = ("adam", "adamw", "sgd")


class TrainingSearch:
    """Used once."""

    def __init__(self, asked: Variant, memory: Memory, card: Card, trials: Trials) -> None:
        self._asked, self._trials = asked, trials
        self._weights, self._half = weights_of(memory), half_dtype(card)
        self._batch = batch_size_name(memory)
        rows = asked.sizes[self._batch] if self._batch else 1
        at, nodes = memory.at(**asked.sizes), graph_of(memory.program).nodes
        # What the card has for tensors.
        self._room = card.usable_bytes - bytes_beside_allocator(at.graph)
        self._activations_of_a_row = at.by_kind[ACTIVATIONS] / rows
        self._logits_of_a_row = _logit_bytes(at) / rows
        blocks = [path for path in at.graph.module_types if _BLOCK.fullmatch(path)]
        self._kept_by_checkpointing = _BLOCKS_KEPT / max(len(blocks), _BLOCKS_KEPT)
        self._has_batch_norm = any("batch_norm" in node.operator for node in nodes)
        self._compiler_option = "compile_blocks" if len(nodes) > _MOST_COMPILED_AT_ONCE else "compile"
        self._may_compile = not (asked.request.compile or asked.request.compile_blocks or asked.request.compile_mode)
        self._fuses_loss = self._logits_of_a_row * rows > _LARGE_LOGITS * card.usable_bytes

    def options(self, asked_fits: bool) -> list[Option]:
        """Find the options that fit, apart from the step as it was asked."""
        self._fuses_loss &= not asked_fits
        found = self._search(asked_fits)
        if self._fuses_loss and not self._trials.has_sized("fused_loss"):
            # This model's loss cannot be fused.
            self._fuses_loss = False
            found = self._search(asked_fits)
        return found

    def _search(self, asked_fits: bool) -> list[Option]:
        asked = self._asked
        if asked_fits:
            return [] if (tuned := self._tuned(asked)) == asked else self._within(tuned)
        altered = [partial(self._within, recipe) for recipe in self._altered(asked) if self._could_fit(recipe)]
        found = self._trials.run([self._with_the_same_result, *altered])
        if not any(option.cards <= asked.cards for option in found):
            found += self._with_the_lightest()
        return found

    def _with_the_same_result(self) -> list[Option]:
        asked = self._asked
        tuned = self._tuned(asked)
        found = self._within(asked, tries_all=True)
        if tuned != asked:
            found += self._within(tuned, tries_all=True)
        for recipe in self._sharded(tuned):
            found += self._within(recipe)
        return found or self._squeezed(tuned) or self._within(self._offloaded(asked)) + self._on_more_cards(tuned)

    def _tuned(self, variant: Variant) -> Variant:
        """Add the changes that nearly always save both time and memory, such as autocast."""
        request = variant.request
        if self._weights.are_float32 and not request.autocast and request.dtype == self._asked.request.dtype:
            variant = variant.changed("autocast", autocast=self._half)
        optimizer = (request.optimizer or "adamw").lower()
        has_form = request.optimizer_form or (request.is_from_hub and optimizer == "adamw")
        if not has_form and not request.offload and optimizer in _FUSED:
            variant = variant.changed("fused optimizer", optimizer_form="fused")
        if self._fuses_loss and not request.fused_loss:
            variant = variant.changed("fused loss", fused_loss=True)
        return variant

    def _sharded(self, variant: Variant) -> Iterator[Variant]:
        """The other ways in which the cards that were given can share the model."""
        request = variant.request
        if variant.cards > (request.tensor_parallel or 1):
            for stage in range(_stage_of(variant) + 1, 4):
                yield variant.changed(f"ZeRO {stage}", zero=stage, parallel=None)

    def _offloaded(self, variant: Variant) -> Variant:
        if not variant.request.offload:
            variant = variant.changed("offload", offload=True, zero=None, parallel=None)
        return self._tuned(variant)

    def _on_more_cards(self, variant: Variant) -> list[Option]:
        counts = [variant.cards << power for power in range(1, _MOST_CARDS.bit_length())]
        recipes = [self._spread(variant, count) for count in counts if count <= _MOST_CARDS]
        for recipe in [recipe for recipe in recipes if self._could_fit(recipe)][:_DOUBLINGS]:
            if found := self._within(recipe):
                return found
            # More cards shrink only what is sharded, and the optimizer's temporaries with it.
            if self._trials.least_peak_on(recipe.cards) - 2 * self._least_bytes(recipe) > self._room:
                break
        return []

    def _spread(self, variant: Variant, cards: int) -> Variant:
        """Spread a variant over more cards, each with its share of the same whole batch if that divides."""
        rows, factor = self._rows(variant), cards // variant.cards
        variant = variant.changed("FSDP", world_size=cards, zero=None, parallel=None)
        if self._batch is None or rows % factor:
            variant = variant.changed("a larger whole batch", alters=True)
        if self._batch is None:
            return variant
        share = -(-rows // factor)
        variant = replace(variant, sizes={**variant.sizes, self._batch: share})
        variant = replace(variant, request=replace(variant.request, accumulation=None))
        return variant.changed(f"{self._batch}={share} a card", alters=self._has_batch_norm)

    def _altered(self, variant: Variant) -> Iterator[Variant]:
        """The recipes that change what is learned, each lighter than the one before."""
        request, halved = variant.request, variant
        if self._weights.are_float32 and self._half == "bfloat16":
            halved = variant.changed("pure bfloat16", alters=True, dtype="bfloat16", autocast=None)
            yield self._tuned(halved)
        if (request.optimizer or "adamw").lower() in ("adam", "adamw") and not request.lora:
            options = {"optimizer": f"{request.optimizer or 'adamw'}8bit".lower(), "optimizer_form": None}
            for recipe in [variant] if halved is variant else [variant, halved]:
                yield self._tuned(recipe.changed("8-bit optimizer", alters=True, **options))
        adapted = halved
        if self._weights.are_float32 and self._half == "float16":
            # Frozen weights need no more, and the adapters stay in float32.
            adapted = variant.changed("float16 weights", alters=True, dtype="float16", autocast=None)
        if not request.lora:
            yield self._tuned(adapted.changed(f"LoRA {_LORA_RANK}", alters=True, lora=_LORA_RANK))
        if self._weights.are_dense:
            rank = request.lora or _LORA_RANK
            yield self._tuned(adapted.changed(f"QLoRA {rank}", alters=True, lora=rank, quantize="nf4"))

    def _with_the_lightest(self) -> list[Option]:
        """Try all that is left on the lightest recipe. The plan can then name it, even if arithmetic ruled it out."""
        recipes = [self._tuned(self._asked), *self._altered(self._asked)]
        lightest = min(reversed(recipes), key=self._least_bytes)
        self._trials.fitting(self._smallest(lightest))
        return self._squeezed(lightest)

    def _smallest(self, recipe: Variant) -> Variant:
        return self._in_batches(self._checkpointed(recipe), self._batch_sizes(recipe)[-1])

    def _squeezed(self, recipe: Variant) -> list[Option]:
        """For a recipe whose smallest batch does not fit even with checkpointing: compiling, and the host's memory."""
        if self._least_bytes(recipe) >= self._room:
            return []
        smallest = self._smallest(recipe)
        # One row takes a trace of its own, so two stand for it.
        rows = 2 if self._batch is not None and self._rows(recipe) > 1 else 1
        sizes = smallest.sizes if rows == 1 else {**smallest.sizes, str(self._batch): rows}
        try:
            at = self._trials.memory(smallest).at(**sizes)
        except MetaTensorError:
            return []
        growing = at.by_kind[ACTIVATIONS] + at.by_kind[TEMPORARIES]
        excess = at.peak - growing + growing / rows - self._room
        variants = []
        if self._may_compile and excess < _SAVED_BY_COMPILING * growing / rows:
            variants.append(smallest.changed("compile", **{self._compiler_option: True}))
        if not recipe.request.offload_activations and excess < growing / rows:
            variants.append(smallest.changed("offloaded activations", offload_activations=True))
        return [option for option in map(self._trials.fitting, variants) if option is not None]

    def _within(self, recipe: Variant, tries_all: bool = False) -> list[Option]:
        """The largest batch that fits without checkpointing; and with it, if there is none or `tries_all` is set."""
        if not self._could_fit(recipe):
            return []
        found: list[Option] = []
        needs_checkpointing = recipe.request.checkpointing or not self._could_keep_activations(recipe)
        for variant in [self._checkpointed(recipe)] if needs_checkpointing else [recipe, self._checkpointed(recipe)]:
            option = self._largest_batch(variant)
            if option is not None:
                found.append(option)
                is_whole = "--accumulation" not in option.flags
                if is_whole or not tries_all:
                    break
        return found

    def _checkpointed(self, variant: Variant) -> Variant:
        return variant if variant.request.checkpointing else variant.changed("checkpointing", checkpointing=True)

    def _largest_batch(self, variant: Variant) -> Option | None:
        sizes = self._batch_sizes(variant)
        # The trace with accumulation serves all the smaller batches, and says whether the whole one is worth a trace.
        # But it takes twice as long, so the whole batch comes first where that is likely to fit.
        is_worth_a_trace = len(sizes) == 1 or self._is_likely_to_fit(variant) or self._may_fit_at_once(variant)
        if is_worth_a_trace and (whole := self._trials.fitting(variant)):
            return whole
        return next(filter(None, (self._fitting(self._in_batches(variant, size)) for size in sizes[1:])), None)

    def _is_likely_to_fit(self, variant: Variant) -> bool:
        """A guess for the whole batch, from the step as it was asked."""
        is_checkpointed = variant.request.checkpointing and not self._asked.request.checkpointing
        kept = self._kept_by_checkpointing if is_checkpointed else 1
        row = kept * self._activations_of_a_row * self._width_of(variant)
        return self._least_bytes(variant) + row * variant.sizes[str(self._batch)] < self._room

    def _fitting(self, variant: Variant) -> Option | None:
        """The variant's option if it fits. A batch of one is not traced if two and three rows show that it cannot."""
        if self._batch is not None and variant.sizes[self._batch] == 1:
            with suppress(MetaTensorError):
                memory = self._trials.memory(variant)
                two, three = (memory.at(**{**variant.sizes, self._batch: rows}).peak for rows in (2, 3))
                if two - (1 + _SPARED_BY_ONE_ROW) * (three - two) > self._room:
                    return None
        return self._trials.fitting(variant)

    def _may_fit_at_once(self, variant: Variant) -> bool:
        """Whether the whole batch might fit if no gradients were kept from an earlier one."""
        try:
            at = self._trials.memory(self._in_batches(variant, self._batch_sizes(variant)[-1])).at(**variant.sizes)
        except MetaTensorError:
            return False
        return at.peak - at.by_kind["gradients"] < self._room

    def _rows(self, variant: Variant) -> int:
        """The samples of one card's step."""
        return (variant.sizes[self._batch] if self._batch else 1) * (variant.request.accumulation or 1)

    def _batch_sizes(self, variant: Variant) -> list[int]:
        """The batch sizes that accumulate to the same step, from the one that was asked for down."""
        if self._batch is None:
            return [1]
        rows = self._rows(variant)
        divisors = {each for low in range(1, math.isqrt(rows) + 1) if rows % low == 0 for each in (low, rows // low)}
        return sorted((divisor for divisor in divisors if divisor <= variant.sizes[self._batch]), reverse=True)

    def _in_batches(self, variant: Variant, size: int) -> Variant:
        if self._batch is None or size == variant.sizes[self._batch]:
            return variant
        count = self._rows(variant) // size
        # Batch norm sees only the rows of one batch.
        smaller = variant.changed(f"{count} batches of {size}", alters=self._has_batch_norm, accumulation=count)
        return replace(smaller, sizes={**variant.sizes, self._batch: size})

    def _could_fit(self, variant: Variant) -> bool:
        """Whether the weights and the state might fit, and whether the loss of a single row might."""
        # Its backward pass holds the log-probabilities and two gradients of their size.
        logits = 0 if variant.request.fused_loss else 3 * self._logits_of_a_row * self._width_of(variant)
        return max(self._least_bytes(variant), logits) < self._room

    def _width_of(self, variant: Variant) -> float:
        """The least share of their bytes that the activations keep in the variant's precision."""
        request, asked = variant.request, self._asked.request
        return 1 if (request.dtype, request.autocast) == (asked.dtype, asked.autocast) else 0.5

    def _could_keep_activations(self, variant: Variant) -> bool:
        """Whether the activations of a single row might fit beside the weights and the optimizer's state."""
        spared = self._logits_of_a_row if variant.request.fused_loss else 0
        activations = _KEPT_ACTIVATIONS * max(self._activations_of_a_row - 2 * spared, 0)
        return self._least_bytes(variant) + activations * self._width_of(variant) < self._room

    def _least_bytes(self, variant: Variant) -> float:
        """A lower bound: the weights, their gradients and the optimizer's state on one card."""
        request, asked = variant.request, self._asked.request
        if request.offload:
            return 0
        weight = self._weights.nbytes / max(self._weights.parameters, 1)
        if request.dtype != asked.dtype:
            weight = min(weight, 2)
        if request.quantize != asked.quantize:
            weight = 0.5
        gradient = 0 if request.lora or request.freeze else weight
        optimizer = (request.optimizer or "adamw").lower()
        state = {"adam": 2 * gradient, "adamw": 2 * gradient, "adam8bit": 2, "adamw8bit": 2}.get(optimizer, 0)
        split = request.tensor_parallel or 1
        parts = (state if gradient else 0, gradient, weight)
        # Stage 1 shards the first of these, stage 2 the first two, and stage 3 all.
        shards = [variant.cards if stage <= _stage_of(variant) else split for stage in (1, 2, 3)]
        return self._weights.parameters * sum(part / count for part, count in zip(parts, shards))


def _logit_bytes(at: Breakdown) -> int:
    """The bytes of the largest result of a log-softmax, which a cross-entropy saves."""
    softmaxes = {node.call for node in at.graph.nodes if node.call.operator.family is Family.LOG_SOFTMAX}
    return max((at.evaluate(call.layouts[0].nbytes) for call in softmaxes), default=0)


def _stage_of(variant: Variant) -> int:
    return variant.request.zero or (0 if variant.request.parallel == "ddp" else 3)


def batch_size_name(memory: Memory) -> str | None:
    """The size that counts samples: `batch`, or else the one with which every input begins."""
    names = memory.program.size_names
    leading = {str(given.value.shape[0]) for given in memory.program.inputs if given.value.shape}
    return "batch" if "batch" in names else next((name for name in names if leading == {name}), None)
