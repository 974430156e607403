"""The memory of a function that loops over a size, as a formula in that size."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from itertools import accumulate

from ...runtime import log
from ...runtime.errors import SizeError, UnsupportedOpError
from ...symbolic import Substitution, UndecidedError
from ...symbolic.witness import NoWitness, find_witness
from ...tracing.loops.assumptions import NotProvedError
from ..paths.audit import audit
from ..paths.explorer import Path
from ..paths.index_checks import size_guards
from ..paths.induction import InductiveExplorer, is_long, pins_a_size
from .estimate import MemoryModel, PathMemory, Peak

# The numbers of skipped rounds at which the formula is compared with a trace of all the rounds.
_AUDITED_ROUNDS = (2, 5)
_MOST_RESTARTS = 4


class LoopMemoryModel(MemoryModel):
    """Its paths have general rounds. `in_full` is the ordinary model, which traces each length anew."""

    def __init__(self, explorer: InductiveExplorer, main: Path, in_full: MemoryModel) -> None:
        super().__init__(explorer, main)
        self.in_full = in_full

    def eager_peak_at(self, sizes: Mapping[str, int]) -> Peak:
        try:
            peak = super().eager_peak_at(sizes)
        except NotProvedError:
            return self.in_full.eager_peak_at(sizes)
        # At short lengths, values may take a side that fails at all the long ones.
        is_short = self.value_branches and not peak.path.graph.repeats
        return self.in_full.eager_peak_at(sizes) if is_short else peak

    def detailed_peak_at(self, sizes: Mapping[str, int]) -> Peak:
        """With all the rounds, unless they are many and alike."""
        peak = self.peak_at(sizes)
        graph = peak.path.graph
        if not graph.repeats:
            return peak
        are_alike = all(repeat.is_uniform for repeat in graph.repeats)
        return peak if are_alike and is_long(graph, peak.sizes) else self.in_full.peak_at(sizes)


def with_loops_proved(model: MemoryModel) -> MemoryModel:
    """A model whose formula holds for every length of the loops, or else the given one."""
    if not model.explorer.traces_python or not pins_a_size(model.main) or model.on(model.main).has_compiled_code:
        return model
    explorer = InductiveExplorer(model.explorer, model.main.graph.size_names)
    try:
        general = LoopMemoryModel(explorer, _general_path(explorer), model)
        general.take_worst_case()
        for sizes in _audited_sizes(general.on(general.main)):
            _require_same_timeline(general.peak_at(sizes), model.peak_at(sizes))
    except (UndecidedError, UnsupportedOpError, SizeError) as error:
        log.debug(__name__, "no formula in the length of the loop: %s", error)
        return model
    return general


def _general_path(explorer: InductiveExplorer) -> Path:
    explorer.track_hashed_sizes()
    for _ in range(_MOST_RESTARTS):
        path = explorer.first_working_or_first()
        if path.error is not None or pins_a_size(path) or not path.graph.repeats:
            break
        if audit(explorer, path, thorough=False):
            return path
    raise NotProvedError("no path with general rounds works for all lengths")


def _audited_sizes(memory: PathMemory) -> Iterator[dict[str, int]]:
    """Yield sizes with several skipped rounds, and if possible with the copies and kernels of the formula."""
    graph = memory.graph
    choices = [choice for choice in memory.layout_choices if not any(symbol.from_data for symbol in choice.symbols)]
    guards = [guard.test for guard in size_guards(graph)]
    for rounds in _AUDITED_ROUNDS:
        wanted = [repeat.skipped >= rounds for repeat in graph.repeats]
        found = find_witness([*guards, *wanted, *choices], graph.symbols, graph.witness)
        if isinstance(found, NoWitness) or is_long(graph, found):
            found = find_witness([*guards, *wanted], graph.symbols, graph.witness)
        if not isinstance(found, NoWitness):
            yield {name: found[name] for name in graph.size_names}
        elif rounds == _AUDITED_ROUNDS[0]:
            raise NotProvedError("the loops are short, so their traces cost little")


def _require_same_timeline(abridged: Peak, full: Peak) -> None:
    """Compare the peaks of all lines, since at few rounds the highest of them may not be one that grows."""
    if not abridged.path.graph.repeats:
        raise NotProvedError("sizes on the general path were traced in full")
    ours, theirs = _peaks_of_lines(abridged), _peaks_of_lines(full)
    differing = [line for line in ours.keys() & theirs.keys() if ours[line] != theirs[line]]
    if abridged.most != full.most or differing:
        shown = {line: (ours[line], theirs[line]) for line in differing}
        raise NotProvedError(f"a trace of all rounds takes {full.most} bytes and not {abridged.most}; by line: {shown}")


def _peaks_of_lines(peak: Peak) -> dict[Hashable, int]:
    """The most live bytes at the allocations of each line, in each pass and on each device."""
    peaks: dict[Hashable, int] = {}
    for device in peak.path.devices:
        own = peak.path.on_device(device)
        changes = [0] * (len(peak.path.graph.nodes) + 2)
        for buffer, nbytes in zip(own.buffers, own.nbytes(Substitution(peak.sizes))):
            changes[buffer.born] += nbytes
            changes[buffer.freed] -= nbytes
        live = list(accumulate(changes))
        for buffer in own.buffers:
            if buffer.node is not None and not buffer.is_lumped:
                line = device, buffer.node.context.phase, buffer.place.position
                peaks[line] = max(peaks.get(line, 0), live[buffer.born])
    return peaks
