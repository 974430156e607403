"""Sizing variants of one step. Each distinct trace is made once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ...analysis.memory.remedies import remedies
from ...api.breakdown import Breakdown, seconds_with_passes
from ...api.memory import Memory
from ...api.text import held_by, largest_part
from ...core.cards import Card
from ...hardware.cards import find_card
from ...runtime.collector import collector_paused, skip_young_collections
from ...symbolic import MetaTensorError, UndecidedError
from ..model import TRACED_PASSES, TargetError
from ..request import Request
from ..trace_cache import Sources, sources_of
from .results import Option
from .workers import run_all


@dataclass(frozen=True)
class Variant:
    """The step with some changes, at given sizes."""

    request: Request
    sizes: Mapping[str, int]
    expandable_segments: bool = False
    changes: tuple[str, ...] = ()
    alters: tuple[str, ...] = ()

    def changed(self, change: str, *, alters: bool = False, **options: object) -> Variant:
        """Copy with other values for some of the request's options. `alters` says that the result differs too."""
        return replace(
            self,
            request=replace(self.request, **options),  # type: ignore[arg-type]
            changes=(*self.changes, change),
            alters=(*self.alters, change) if alters else self.alters,
        )

    @property
    def card(self) -> Card:
        assert self.request.gpu is not None
        return find_card(self.request.gpu)

    @property
    def cards(self) -> int:
        return max(self.request.world_size or 1, self.request.tensor_parallel or 1)

    @property
    def flags(self) -> list[str]:
        settings = ",".join(f"{name}={size}" for name, size in self.sizes.items())
        flags = [*self.request.flags, *(["--set", settings] if settings else [])]
        return [*flags, "--expandable-segments"] if self.expandable_segments else flags


# A part of a search that needs no other part's results.
Task = Callable[[], list[Option]]


@dataclass
class _Findings:
    """What sizing variants has shown, beside the options that fit."""

    # The live bytes of each variant that was sized.
    peaks: list[tuple[int, Variant]] = field(default_factory=list)
    # The changes of the first variant that failed for each reason.
    failures: dict[str, str] = field(default_factory=dict)
    # None if another run might find otherwise from the same sources, as after a time limit or a lost connection.
    sources: Sources | None = field(default_factory=Sources)

    def add(self, later: _Findings) -> None:
        self.peaks += later.peaks
        self.failures |= {reason: changes for reason, changes in later.failures.items() if reason not in self.failures}
        if self.sources is None or later.sources is None:
            self.sources = None
        else:
            self.sources.add(later.sources)


class Trials:
    """Sizes variants, and remembers what could not be traced and what took the least."""

    def __init__(self, say: Callable[[str], None], use_cache: bool) -> None:
        self._say, self._use_cache = say, use_cache
        self._traced: dict[tuple[str, ...], Memory | MetaTensorError] = {}
        self._found = _Findings()
        # Whether the step has been traced as it was asked, and how many processes share the tasks.
        self._has_traced, self.processes = False, 1

    def __getstate__(self) -> dict[str, object]:
        """A worker gets no traces, and says nothing."""
        return vars(self) | {"_say": _say_nothing, "_traced": {}, "_found": _Findings()}

    @property
    def failures(self) -> dict[str, str]:
        """Why each variant that failed did, by its changes."""
        return {changes: reason for reason, changes in self._found.failures.items()}

    def sources(self) -> Sources | None:
        """What all results so far rest on. None if they are not to be kept in the cache."""
        memories = [found for found in self._traced.values() if isinstance(found, Memory)]
        self._found.add(_Findings(sources=sources_of(memories)))
        return self._found.sources

    def run(self, tasks: Sequence[Task]) -> list[Option]:
        """Return the options of all the tasks, in order. Some may run in other processes, on copies of this object."""
        options = []
        for found, findings in run_all([partial(self._with_findings, task) for task in tasks], self.processes):
            options += found
            self._found.add(findings)
        return options

    def _with_findings(self, task: Task) -> tuple[list[Option], _Findings]:
        earlier, self._found = self._found, _Findings()
        # Traces are millions of objects that stay to the plan's end. Scanning them would take a sixth of its time.
        with collector_paused():
            options = task()
            skip_young_collections()
        self.sources()
        findings, self._found = self._found, earlier
        return options, findings

    def memory(self, variant: Variant) -> Memory:
        """Estimate a variant's memory, once. Accumulation over more batches than are traced shares one trace."""
        request = variant.request
        if (request.accumulation or 1) > TRACED_PASSES:
            request = replace(request, accumulation=TRACED_PASSES)
        key = tuple(request.flags)
        if key not in self._traced:
            self._say(f"tracing on {request.gpu}: {', '.join(variant.changes) or 'as it is'}")
            try:
                self._traced[key] = request.estimate_memory(use_cache=self._use_cache, is_variant=self._has_traced)
            except MetaTensorError as error:
                self._traced[key] = error
                self._note_if_passing(error)
            self._has_traced = True
        found = self._traced[key]
        if isinstance(found, MetaTensorError):
            raise found
        return found

    def option(self, variant: Variant, at: Breakdown | None = None) -> Option:
        """Size a variant and return it as an option, whether it fits or not."""
        request, card = variant.request, variant.card
        at = at or self.memory(variant).at(**variant.sizes)
        self._note_peak(variant, at)
        return Option(
            changes=list(variant.changes),
            alters=list(variant.alters),
            flags=variant.flags,
            gpu=card.name,
            cards=variant.cards,
            total=at.total(variant.expandable_segments),
            capacity=at.capacity,
            seconds=seconds_with_passes(at, request.accumulation),
            host=at.by_device.get("cpu", 0) if request.offload or request.offload_activations else 0,
        )

    def least(self, cards: int) -> tuple[Option, list[str]]:
        """Of the variants that were sized on up to that many cards, the smallest one, and what holds its peak."""
        _, variant = min((peak for peak in self._found.peaks if peak[1].cards <= cards), key=lambda each: each[0])
        at = self.memory(variant).at(**variant.sizes)
        # The batch is as small as it can be, and would only count the other causes again.
        causes = [remedy for remedy in remedies(at) if remedy.held and remedy.cause != "batch"]
        causes.sort(key=lambda remedy: -remedy.held)
        return self.option(variant, at), [largest_part(at), *[f"it has {held_by(cause)}" for cause in causes]]

    def least_peak_on(self, cards: int) -> int:
        """The least live bytes of the variants that were sized on exactly that many cards, or 0."""
        return min((peak for peak, variant in self._found.peaks if variant.cards == cards), default=0)

    def has_sized(self, option: str) -> bool:
        """Whether some variant with this option of the request could be traced."""
        return any(getattr(variant.request, option) for _, variant in self._found.peaks)

    def fitting(self, variant: Variant) -> Option | None:
        """The option if it fits, with expandable segments if only fragmentation is in its way."""
        try:
            at = self.memory(variant).at(**variant.sizes)
        except MetaTensorError as error:
            self.note_failure(variant, error)
            return None
        # Replaying the allocator takes a second for a large model, and can only add to the peak.
        if at.peak > variant.card.usable_bytes:
            self._note_peak(variant, at)
            return None
        option = self.option(variant, at)
        if not option.fits and not variant.expandable_segments:
            option = self.option(replace(variant.changed("expandable segments"), expandable_segments=True), at)
        return option if option.fits else None

    def note_failure(self, variant: Variant, error: MetaTensorError) -> None:
        """Record why a variant failed, once for each reason. An unsupported variant must not end the plan."""
        self._found.failures.setdefault(str(error).partition("\n")[0], ", ".join(variant.changes))
        self._note_if_passing(error)

    def _note_if_passing(self, error: MetaTensorError) -> None:
        """A limit on time, or a config that could not be fetched, need not stop the next run."""
        if isinstance(error, UndecidedError | TargetError):
            self._found.sources = None

    def _note_peak(self, variant: Variant, at: Breakdown) -> None:
        self._found.peaks.append((at.peak, variant))
        # Inductor's process may only have run out of memory this once.
        if at.left_eager is not None:
            self._found.sources = None


def _say_nothing(text: str) -> None:
    pass
