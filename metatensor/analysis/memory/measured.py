"""A peak and a step's time again, with what real calls took on this machine in place of the models."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from ...core.devices import CPU
from ...core.dtypes import HALVES
from ...core.operators import Returns
from ...core.registry import is_built_in
from ...core.tape import Call
from ...core.trees import layouts_in
from ...executors.measuring.trials import Measurement, NotMeasured, Trial, trial_of, trial_of_a_view
from ...hardware.cards import card_of
from ...hardware.timing import CallTime
from ...runtime.errors import RunError
from ...symbolic import Substitution
from .budgets import show_bytes
from .cost import SteadyStep, StepTime, at_sizes
from .doubtful_calls import TOLERANCE, doubtful_calls
from .estimate import Peak
from .flops import flops
from .lifetimes import Buffer, buffers_of

if TYPE_CHECKING:
    from ...executors.measuring.bench import Bench, Progress

DEFAULT_CAP = "2GiB"
_LISTED = 3
# The work that is run without being asked for, which takes a laptop some seconds. A processor that has no instructions
# for 16-bit floats is many times slower with those.
_UNASKED_FLOPS, _COST_OF_HALVES = 2e12, 16


class Unmeasured(NamedTuple):
    """A distinct call that keeps its modelled scratch and time, and why."""

    call: str
    reason: str


@dataclass(frozen=True)
class MeasuredPeak:
    """A peak that rests on measurements, and what was measured for it."""

    peak: Peak
    modelled: Peak
    # Such as "AMD EPYC, 2 threads". None if nothing could be run.
    machine: str | None
    # The number of distinct calls that were run, or found in the cache.
    count: int
    unmeasured: list[Unmeasured]
    # By the graph's own calls. Those that were not measured are missing. It is empty if only scratch was measured.
    times: dict[Call, CallTime]

    @property
    def sentences(self) -> list[str]:
        """What was measured, and then for each reason the calls that were not."""
        calls = "1 distinct call" if self.count == 1 else f"{self.count:,} distinct calls"
        if self.times:
            measured = f"The scratch and time of {calls} were measured, each alone, on {self.machine}."
            return [measured, *(f"Modelled, since {reason}: {named}." for reason, named in self._by_reason.items())]
        if not self.count:
            return []
        return [
            f"The scratch of {calls} could move the peak by more than {TOLERANCE:.0%}, so it was measured on "
            f"{self.machine}; --no-measure declines."
        ]

    @property
    def warnings(self) -> list[str]:
        """For each reason, the calls that could move the peak and were not measured."""
        return [
            f"The peak may be off by more than {TOLERANCE:.0%}. Scratch is only modelled, since {reason}: {named}."
            for reason, named in ({} if self.times else self._by_reason).items()
        ]

    @property
    def _by_reason(self) -> dict[str, str]:
        calls = defaultdict(list)
        for each in self.unmeasured:
            calls[each.reason].append(each.call)
        return {
            reason: ", ".join(named[:_LISTED]) + (f" and {len(named) - _LISTED} more" if named[_LISTED:] else "")
            for reason, named in calls.items()
        }

    def step_time(self, step: SteadyStep, model: Callable[[Call], CallTime]) -> StepTime:
        """`model` gives the time of a call that was not measured.

        It knows nothing of this processor, so on the CPU it is scaled by how far off it is for the calls that were.
        """
        times = {plain: self.times[call] for call, plain in step.calls.items() if call in self.times}
        missing = [plain for plain in step.calls.values() if plain not in times]
        if not missing or self.peak.path.devices != ["cpu"]:
            return step.time(lambda call: times.get(call) or model(call))
        for call in missing:
            alike = [each for each in times if each.operator.root is call.operator.root] or list(times)
            real, modelled = sum(times[each].host for each in alike), sum(model(each).host for each in alike)
            times[call] = CallTime(model(call).host * (real / modelled if modelled else 1))
        return step.time(times.__getitem__)


def measured_peak(modelled: Peak, cap: int, progress: Progress) -> MeasuredPeak:
    """Calls whose tensors pass `cap` bytes are not run. Of the paths that values choose, the highest counts."""
    bench = _bench_for(modelled)
    return _highest([_on_one_path(peak, bench, cap, progress) for peak in (modelled, *modelled.alternatives)], modelled)


def peak_without_doubt(modelled: Peak, cap: int, progress: Progress) -> MeasuredPeak | None:
    """As `measured_peak`, but only for the scratch that could move a peak on the CPU. None if there is none."""
    if modelled.path.devices != ["cpu"] or _why_not_traced_here(modelled) is not None:
        return None
    found = [_doubtful_on_one_path(peak, cap, progress) for peak in (modelled, *modelled.alternatives)]
    return _highest(found, modelled) if any(measured.count or measured.unmeasured for measured in found) else None


def _highest(found: list[MeasuredPeak], modelled: Peak) -> MeasuredPeak:
    highest = max(found, key=lambda each: each.peak.most)
    least = min(measured.peak.least for measured in found)
    return replace(highest, peak=replace(highest.peak, least=least), modelled=modelled)


def _why_not_traced_here(peak: Peak) -> str | None:
    """Why a trace's kernels are none that this machine could run, if so."""
    memory, device = peak.path.graph.memory, peak.path.devices[0]
    if memory.library is not None:
        library = "NumPy" if memory.library == "numpy" else memory.library
        return f"cannot measure: only PyTorch's kernels are run, and this trace is of {library}'s"
    if device != "cpu" and not device.startswith("cuda"):
        return f"cannot measure on the {device} device, only on the cpu and on cuda"
    return None


def _bench_for(peak: Peak) -> Bench:
    from ...executors.measuring.bench import bench_for

    if (reason := _why_not_traced_here(peak)) is not None:
        raise RunError(reason)
    try:
        return bench_for(None if peak.path.devices[0] == "cpu" else card_of(peak.path.graph))
    except ModuleNotFoundError as error:
        raise RunError(f"cannot measure without {error.name}; install metatensor-shapes[torch]") from error


class _Calls:
    """The distinct calls of one path at its sizes, and what has been found for each."""

    def __init__(self, modelled: Peak) -> None:
        graph = modelled.path.graph
        self._modelled, self._substitute = modelled, Substitution({**graph.witness, **modelled.sizes})
        self.distinct = dict.fromkeys(node.call for node in graph.nodes[graph.setup_end :])
        # Those that run a kernel, each with its copy in plain numbers.
        self.plain = {call: at_sizes(call, self._substitute) for call in self.distinct if _runs_a_kernel(call)}
        self.outcomes: dict[Call, Measurement | NotMeasured] = {}
        self.trials: dict[Call, Trial] = {}

    def add_trial(self, call: Call, cap: int, is_timed: bool) -> None:
        """Or note why the call is not run."""
        sized = self.plain[call]
        if (reason := _why_not(sized, self._substitute(self._modelled.path.scratch[call]), cap)) is not None:
            self.outcomes[call] = NotMeasured(reason)
        else:
            self.trials[call] = replace(trial_of(sized), is_timed=is_timed)

    @property
    def measured(self) -> dict[Call, Measurement]:
        return {call: each for call, each in self.outcomes.items() if isinstance(each, Measurement)}

    def peak(self, machine: str | None, times: dict[Call, CallTime]) -> MeasuredPeak:
        measured = self.measured
        unmeasured = [
            Unmeasured(_describe(self.plain[call]), each.reason)
            for call, each in self.outcomes.items()
            if isinstance(each, NotMeasured)
        ]
        peak = _peak_with(self._modelled, measured) if measured else self._modelled
        count = len({repr(self.trials[call]) for call in measured})
        return MeasuredPeak(peak, self._modelled, machine, count, list(dict.fromkeys(unmeasured)), times)


def _on_one_path(modelled: Peak, bench: Bench, cap: int, progress: Progress) -> MeasuredPeak:
    calls = _Calls(modelled)
    for call in calls.plain:
        calls.add_trial(call, cap, is_timed=True)
    view, *others = bench.measure([trial_of_a_view(), *calls.trials.values()], progress)
    if isinstance(view, NotMeasured):
        raise RunError(f"cannot measure even a view: {view.reason}")
    calls.outcomes.update(zip(calls.trials, others))
    times = {call: CallTime(view.host_seconds) for call in calls.distinct if call not in calls.plain}
    times |= {call: CallTime(each.host_seconds, each.device_seconds) for call, each in calls.measured.items()}
    return calls.peak(str(bench), times)


def _doubtful_on_one_path(modelled: Peak, cap: int, progress: Progress) -> MeasuredPeak:
    calls = _Calls(modelled)
    for call in doubtful_calls(modelled, calls.plain):
        calls.add_trial(call, cap, is_timed=False)
    _drop_long_trials(calls)
    machine = None
    if calls.trials:
        try:
            bench = _bench_for(modelled)
            calls.outcomes.update(zip(calls.trials, bench.measure(list(calls.trials.values()), progress)))
            machine = str(bench)
        except RunError as error:
            # Nobody asked for a measurement, so the modelled figure stands.
            calls.outcomes.update(dict.fromkeys(calls.trials, NotMeasured(f"nothing can be run ({error})")))
    return calls.peak(machine, {})


def _drop_long_trials(calls: _Calls) -> None:
    """Keep the first ones, as far as their work stays within what is run unasked."""
    kept, left = set[str](), _UNASKED_FLOPS
    for call, trial in list(calls.trials.items()):
        sized = calls.plain[call]
        has_halves = any(layout.dtype in HALVES for layout in sized.layouts)
        work = 0 if repr(trial) in kept else int(flops(sized)) * (_COST_OF_HALVES if has_halves else 1)
        if work <= left:
            kept.add(repr(trial))
            left -= work
        else:
            del calls.trials[call]
            calls.outcomes[call] = NotMeasured("running it takes long, and needs --measure")


def _runs_a_kernel(call: Call) -> bool:
    operator = call.operator
    only_relays = operator.returns in (Returns.SELF, Returns.REBOUND) and not operator.mutates
    is_bookkeeping = operator.uninitialized or operator.sets_random_state or operator.reads_random_state
    if operator.returns is Returns.VIEW or only_relays or is_bookkeeping:
        return False
    tensors = layouts_in((call.args, call.kwargs, call.result))
    return bool(tensors) and all(layout.device != "meta" for layout in tensors)


def _why_not(call: Call, modelled_scratch: int, cap: int) -> str | None:
    """The reason not to run a call, if there is one."""
    if not is_built_in(call.operator) or call.operator.library:
        return "only ATen's operators are run"
    operands = layouts_in((call.args, call.kwargs))
    if len({layout.device for layout in (*operands, *call.layouts) if layout.device != CPU}) > 1:
        return "only one GPU is used"
    if any(stride < 0 for layout in operands for stride in layout.strides):
        return "PyTorch has no negative strides"
    held = [*operands, *call.layouts] if call.operator.returns is Returns.NEW else operands
    if sum(each.replace(offset=0).storage_bytes for each in held) + modelled_scratch > cap:
        return f"the tensors take more than the cap of {show_bytes(cap)}"
    return None


def _describe(call: Call) -> str:
    """Such as `mm(float32[8, 4], float32[4, 2])`. A call without operands shows its result."""
    tensors = layouts_in((call.args, call.kwargs)) or call.layouts
    shown = [repr(layout).partition("@")[0] for layout in tensors[:3]]
    return f"{call.operator.name}({', '.join(shown)}{', ...' if len(tensors) > 3 else ''})"


def _peak_with(modelled: Peak, measured: dict[Call, Measurement]) -> Peak:
    path = modelled.path
    scratch = path.scratch | {call: each.scratch for call, each in measured.items()}
    buffers = [_as_allocated(buffer, measured) for buffer in buffers_of(path.graph, scratch)]
    peak = path.with_buffers(buffers).peak_at(modelled.sizes)
    # Only the sizes that need the most were measured.
    return peak if modelled.least == modelled.most else replace(peak, least=min(modelled.least, peak.most))


def _as_allocated(buffer: Buffer, measured: dict[Call, Measurement]) -> Buffer:
    """A result with the bytes that its storage really has. A kernel may allocate more than its layout, and keep it."""
    node = buffer.node
    if node is None or buffer.layout is None or node.call not in measured:
        return buffer
    for value, nbytes in zip(node.outputs, measured[node.call].results):
        if value.layout is buffer.layout and nbytes is not None:
            return replace(buffer, nbytes=nbytes)
    return buffer
