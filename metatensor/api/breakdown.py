"""`Breakdown`: the memory and the time of a program at given sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from ..analysis.memory.breakdown import MemoryAtSizes
from ..analysis.memory.budgets import parse_budget
from ..analysis.memory.cost import SteadyStep, StepTime
from ..analysis.memory.estimate import PathMemory, Peak
from ..analysis.memory.flops import flops
from ..analysis.memory.latencies import ServerSteps
from ..analysis.memory.measured import DEFAULT_CAP, MeasuredPeak, Unmeasured, measured_peak, peak_without_doubt
from ..analysis.memory.stated import assumptions_of, scratch_sentences, warnings_of
from ..core.cards import Card
from ..core.tape import Call
from ..hardware.allocator_settings import settings_sentences
from ..hardware.cards import card_of, moved_to
from ..hardware.timing import CallTime, call_time, has_rates
from ..runtime.locations import SourceLocation


class Breakdown(MemoryAtSizes):
    """The peak at given sizes, and what it consists of. `Memory.at` makes one."""

    def __init__(
        self,
        peak: Peak,
        forced: Mapping[str, int],
        value_branches: Sequence[SourceLocation],
        measured: MeasuredPeak | None = None,
    ) -> None:
        super().__init__(peak)
        self._passes = self._graph.memory.passes
        self._peak, self._forced, self._value_branches = peak, forced, value_branches
        self._measured = measured

    def measured(self, cap: str | float = DEFAULT_CAP, progress: Callable[[int, int], None] | None = None) -> Breakdown:
        """The same breakdown, with the scratch and time that each distinct call really takes on this machine.

        A call whose tensors take more than `cap` is not run, and is listed in `unmeasured`. `progress` hears how many
        calls have run, and how many the cache lacks. `RunError` if this machine does not have the trace's card.
        """
        modelled = self._peak if self._measured is None else self._measured.modelled
        found = measured_peak(modelled, parse_budget(cap), progress or (lambda done, total: None))
        return Breakdown(found.peak, self._forced, self._value_branches, found)

    @property
    def measured_on(self) -> str | None:
        """The processor and threads, or the GPU, for a breakdown that `measured` gave. Otherwise None."""
        return None if self._measured is None else self._measured.machine

    @property
    def unmeasured(self) -> list[Unmeasured]:
        """Each `call` that `measured` left with its modelled figures, and the `reason`."""
        return [] if self._measured is None else self._measured.unmeasured

    @cached_property
    def assumptions(self) -> list[str]:
        """What you did not state and was chosen for you, or cannot be modelled, in short sentences."""
        of_scratch = (self._measured and self._measured.sentences) or scratch_sentences(self._peak)
        of_allocator = settings_sentences(self._graph.memory.allocator_settings) if self.overheads else []
        return assumptions_of(self._peak, self._forced, self._value_branches) + of_allocator + of_scratch

    @property
    def warnings(self) -> list[str]:
        """Reasons to think that these sizes are not what you want, such as more positions than the config allows."""
        return warnings_of(self._graph, self.sizes) + ([] if self._measured is None else self._measured.warnings)

    @cached_property
    def flops(self) -> int:
        """The FLOPs of one steady-state step with its backward pass and recomputation, or else of the whole trace."""
        return self._step.flops if self._server is None else self._server.decoding_flops

    @property
    def seconds(self) -> float | None:
        """The time of one step. Unless it is measured, None for the CPU or a card without rates."""
        return None if self._time is None else self._time.seconds

    @property
    def seconds_between_tokens(self) -> float | None:
        """For a server, `seconds`: the time in which each sequence gets its next token, with the cache full."""
        return None if self._server is None else self.seconds

    @cached_property
    def seconds_to_first_token(self) -> float | None:
        """For a server that is otherwise idle, the time to read one prompt of the full length."""
        return None if self._server is None or self.seconds is None else self._server.to_first_token()

    @property
    def least_eager_seconds(self) -> float | None:
        """For a server, a lower bound on `seconds` without its fused kernels and CUDA graphs."""
        return None if self._server is None or self.seconds is None else self._server.between_eager_tokens()

    @property
    def seconds_by_module(self) -> dict[str, float]:
        """Each module's own share of `seconds`, from the costliest. Repeated layers add up, as `layers.*.mlp`."""
        return {} if self._time is None else self._time.by_module

    @property
    def throughput(self) -> dict[str, float]:
        """The `samples` a second, and for a model of text the `tokens`. With several ranks, that is for one."""
        if self._server is None:
            counts = {"samples": self._step.samples, "tokens": self._step.tokens}
        else:
            counts = {"samples": self._server.sequences, "tokens": self._server.sequences}
        return {name: count / self.seconds for name, count in counts.items() if count and self.seconds}

    @cached_property
    def _step(self) -> SteadyStep:
        return SteadyStep(self._graph, {**self._graph.witness, **self._peak.sizes}, self._passes)

    @cached_property
    def _server(self) -> ServerSteps | None:
        server, sizes = self._graph.memory.server, {**self._graph.witness, **self._peak.sizes}
        return None if server is None else ServerSteps(server, sizes, card_of(self._graph))

    @cached_property
    def _time(self) -> StepTime | None:
        card = card_of(self._graph)
        on_gpu = self.device.startswith("cuda")
        if self._server is not None:
            return self._server.between_tokens() if on_gpu and has_rates(card) else None

        def model(call: Call) -> CallTime:
            return call_time(call, int(flops(call)), card, self._graph.memory.tf32)

        if (
            self._measured is not None
            and self._measured.times
            and (not on_gpu or has_rates(card) or not self.unmeasured)
        ):
            return self._measured.step_time(self._step, model)
        return self._step.time(model) if on_gpu and has_rates(card) else None

    def __repr__(self) -> str:
        from .text import breakdown_text, caveat_lines, first_line, peak_line

        return "\n".join(
            [first_line(peak_line(self), self), *caveat_lines(self.warnings, self.assumptions), breakdown_text(self)]
        )

    def _repr_html_(self) -> str:
        from .notebook import breakdown_table

        return breakdown_table(self, [*self.warnings, *self.assumptions])


def seconds_with_passes(at: Breakdown, passes: int | None) -> float | None:
    """`at.seconds` for a step that adds up more batches than were traced."""
    other = Breakdown(at._peak, at._forced, at._value_branches)
    other._passes = passes
    return other.seconds


def measured_where_in_doubt(at: Breakdown, cap: int, progress: Callable[[int, int], None]) -> Breakdown:
    """`at.measured`, but only for the scratch that could move a peak on the CPU. `at` itself if there is none."""
    found = peak_without_doubt(at._peak, cap, progress)
    return at if found is None else Breakdown(found.peak, at._forced, at._value_branches, found)


def with_card(at: Breakdown, card: Card) -> Breakdown:
    """The breakdown on another card that runs the same kernels."""
    path = at._peak.path
    peak = PathMemory(moved_to(path.graph, card), path.layouts_at).peak_at(at._peak.sizes)
    return Breakdown(replace(peak, why_eager=at._peak.why_eager), at._forced, at._value_branches)
