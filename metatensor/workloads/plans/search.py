"""`plan`: from a step that may not fit to the ways in which it does."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ...api.breakdown import with_card
from ...api.memory import Memory
from ...api.program import graph_of, is_onnx
from ...core.cards import Card
from ...core.memory_annotations import PARAMETERS, STATE
from ...hardware.cards import CardName, known_cards
from ...runtime.interrupts import interruptible
from ...symbolic import MetaTensorError, SpecError
from ..request import Request
from ..trace_cache import keep_answer, kept_answer
from .inference import inference_options
from .results import Option, Plan
from .training import TrainingSearch
from .trials import Trials, Variant

if TYPE_CHECKING:
    import torch

# Where the user names no card, the first trace is for this one, and so is the plan if no card will do.
_USUAL_CARD = "h100"
# A step with fewer operators is traced in all its variants before another process has imported PyTorch.
_FEWEST_FOR_WORKERS = 5000


@interruptible
def plan(
    target: str | torch.nn.Module,
    /,
    *inputs: str,
    sizes: Mapping[str, int] | None = None,
    gpu: CardName | None = None,
    expandable_segments: bool = False,
    progress: Callable[[str], None] | None = None,
    cache: bool = False,
    processes: int = 1,
    **options: Any,
) -> Plan:
    """The ways to make a step fit a card, fastest first. Without a `gpu`, the cards on which it fits.

    Args:
        target: A module, which stays as it is, or a command's target such as "hf:openai-community/gpt2".
        inputs: Specs, as for `--input`.
        sizes: A value for each size, for one rank.
        progress: Hears of each trace.
        cache: Whether the traces and plans of an `hf:` target are read from the cache folder, and kept there.
            The cache cannot tell what this process has changed in PyTorch or transformers.
        processes: How many may share the traces of a large `hf:` target. As with `multiprocessing`, more than one
            needs the calling script's own work to stand under `if __name__ == "__main__"`.
        options: Those of `metatensor memory`, with underscores, such as `train=True` or `world_size=8`.
    """
    known = {field.name for field in fields(Request)} - {"target", "inputs", "gpu"}
    if unknown := sorted(options.keys() - known):
        raise SpecError(f"there is no option {unknown[0]!r}; the options are: {', '.join(sorted(known))}")
    if not all(isinstance(text, str) for text in inputs):
        raise SpecError("a plan takes its inputs as the text of specs, such as 'float32[batch, 8]'")
    request = Request(target, inputs, gpu=str(gpu or _USUAL_CARD), **options)
    if request.is_saved:
        raise SpecError("a saved program cannot be traced again, so it has no other ways to run; name its model")
    if is_onnx(target):
        raise SpecError("an ONNX model has no other ways to run; `memory` with --gpu and --fit says what fits")
    asked = Variant(request, dict(sizes or {}), expandable_segments)
    trials = Trials(progress or (lambda text: None), cache)
    if not request.runs_only_installed_code:
        return _search(asked, gpu is None, trials, processes=1)
    if not cache:
        return _search(asked, gpu is None, trials, processes)
    question = "plan", request.cache_key, asked.sizes, expandable_segments, gpu is None and known_cards()
    if (kept := kept_answer(question)) is not None:
        return Plan.from_fields(kept)
    found = _search(asked, gpu is None, trials, processes)
    if (sources := trials.sources()) is not None:
        keep_answer(question, asdict(found), sources)
    return found


def _search(asked: Variant, compares_cards: bool, trials: Trials, processes: int) -> Plan:
    memory = trials.memory(asked)
    if len(graph_of(memory.program).nodes) >= _FEWEST_FOR_WORKERS:
        trials.processes = processes
    at = memory.at(**asked.sizes)
    asked = replace(asked, sizes=at.sizes)
    first = trials.option(asked, at)
    options_found = []
    if compares_cards:
        options_found = _on_each_card(asked, at.by_kind[PARAMETERS] + at.by_kind[STATE], trials)
    if options_found:
        first = first if first.fits else options_found[0]
    else:
        options_found = _on_one_card(asked, first, memory, trials)
    is_stuck = not any(option.cards <= first.cards for option in options_found)
    least, holders = trials.least(first.cards) if is_stuck else (None, [])
    return Plan(
        options=sorted(options_found, key=lambda each: (bool(each.alters), each.seconds or math.inf)),
        asked=first,
        least=least,
        holders=holders,
        compares_cards=compares_cards,
        assumptions=_assumptions([*at.warnings, *graph_of(memory.program).memory.assumptions], trials),
    )


def _on_one_card(asked: Variant, first: Option, memory: Memory, trials: Trials) -> list[Option]:
    card = asked.card
    if asked.request.train:
        found = TrainingSearch(asked, memory, card, trials).options(first.fits)
    else:
        found = [] if first.fits else inference_options(asked, memory, card, trials)
        if not first.fits and (expanded := trials.fitting(asked)):
            found.append(expanded)
    return [first, *found] if first.fits else found


def _on_each_card(asked: Variant, least_bytes: int, trials: Trials) -> list[Option]:
    """The options on each known card that fits. Cards of one compute capability share a trace, as they do kernels."""
    cards = {card.name: card for card in known_cards().values() if card.usable_bytes > least_bytes}
    kinds: dict[tuple[int, int], list[Card]] = {asked.card.capability: []}
    for card in cards.values():
        kinds.setdefault(card.capability, []).append(card)
    found = trials.run([partial(_on_cards_of_one_kind, asked, kind, trials) for kind in kinds.values()])
    return sorted(found, key=lambda option: list(cards).index(option.gpu))


def _on_cards_of_one_kind(asked: Variant, cards: Sequence[Card], trials: Trials) -> list[Option]:
    variants, found = [replace(asked, request=replace(asked.request, gpu=card.name)) for card in cards], []
    for variant, card in zip(variants, cards):
        traced = asked if card.capability == asked.card.capability else variants[0]
        try:
            found.append(trials.option(variant, with_card(trials.memory(traced).at(**variant.sizes), card)))
        except MetaTensorError as error:
            trials.note_failure(variant.changed(card.name), error)
    return [option for option in found if option.fits]


def _assumptions(of_the_step: Sequence[str], trials: Trials) -> list[str]:
    return [
        "Times are modelled, and are for the whole batch. Totals are those of the fullest card.",
        *[f"As it is: {sentence}" for sentence in of_the_step],
        *[f"Left out: {changes}. {reason}" for changes, reason in trials.failures.items()],
    ]
