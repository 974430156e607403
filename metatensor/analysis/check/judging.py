"""From explored paths to a verdict: which sizes work, which fail, and which are not covered."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations

from ...graph.graph import show_sizes
from ...runtime import log
from ...runtime.errors import OperatorError, UnsupportedOpError
from ...symbolic import (
    Condition,
    Kind,
    Steering,
    Substitution,
    Symbol,
    Truth,
    UndecidedError,
    all_of,
    any_of,
    negate,
    symbols_of,
)
from ...symbolic.conditions import tightest
from ...symbolic.limits import current_limits
from ...symbolic.sizes import of_atom
from ...symbolic.space import SizeSpace
from ...symbolic.substitution import satisfies
from ...symbolic.witness import NoWitness, default_value
from ...tracing.blame import is_operators_refusal
from ..paths.audit import audit
from ..paths.explorer import Path, PathExplorer, error_location, error_of
from ..paths.index_checks import index_checks, is_limited, size_guards
from ..paths.induction import InductiveExplorer
from ..paths.search import Exploration, Gap, Progress, explore_all
from ..paths.size_sampling import find_divergence, unproved_lines
from .computed_branches import all_sides_work_alike, reads_weights
from .constraints import LONGEST_LINE, Constraint, Failure, describe, simplified
from .general_path import most_general
from .inner_annotations import annotation_warnings
from .loop_proofs import by_induction, require_no_pin_left
from .loop_sampling import Sample, is_sure_to_work, sample_sizes
from .suspicions import suspicions
from .unlikely_sides import failures_on_unlikely_paths, gaps_at_other_counts, is_reached, refusal_on_unlikely_paths
from .usual_sizes import Squares, listed_examples, usual_sides
from .value_room import require_room
from .value_sampling import is_implied, unfit_masked_write, unlikely_requirement, value_requirements
from .verdict import Finding, Verdict

_MAX_COUNTEREXAMPLES = 8
_MAX_SAMPLED_NAMES = 3
_MAX_AUDITS = 16
_MAX_SQUARE_SIDES = 3
_NO_FORMULA = "no formula was found for the values here"


def judge(explorer: PathExplorer, progress: Progress | None = None, proves_loops: bool = True) -> Verdict:
    """Explore all paths and sum them up. Each error is confirmed by a trace with plain numbers."""
    explorer.track_hashed_sizes()
    if explorer.target is not None:
        explorer.target.hints.keeps_warnings = explorer.target.hints.holds_examples = True
    while True:
        explored = explore_all(explorer, progress)
        require_room(explored.paths, explored.rejected)
        for path in explored.paths:
            path.error = error_of(path)
        if not _agrees_with_plain_traces(explorer, explored.paths):
            continue
        if isinstance(explorer, InductiveExplorer):
            require_no_pin_left(explored)
        elif proves_loops and (proved := by_induction(explorer, explored, partial(judge, progress=progress))):
            return proved
        caught = set() if explorer.target is None else explorer.target.hints.caught_at
        count = len(caught)
        verdict = _Judge(explorer, explored, caught).run()
        if len(caught) == count:
            stated = {} if explorer.target is None else explorer.target.stated_sizes
            verdict.warnings = [*suspicions(verdict, stated), *annotation_warnings(explorer, verdict.main)]
            return verdict
        log.debug(__name__, "restart: the model catches an operator's refusal at %s", sorted(caught))


def _agrees_with_plain_traces(explorer: PathExplorer, paths: list[Path]) -> bool:
    working = [path for path in paths if path.error is None and not path.is_unlikely]
    return all(audit(explorer, path, thorough=path is working[0]) for path in working[:_MAX_AUDITS])


class _Judge:
    def __init__(self, explorer: PathExplorer, explored: Exploration, caught_at: set[str]) -> None:
        """Set up a verdict on the paths. Lines at which the model catches a refusal are added to `caught_at`."""
        self._caught_at = caught_at
        paths = explored.paths
        main = most_general(paths)
        symbols = {name: each for path in paths for name, each in path.graph.symbols.items() if not each.from_data}
        self._explorer, self._gaps = explorer, explored.gaps
        self._can_trace = explorer.target is not None
        self._verdict = Verdict(paths, main, symbols, explored.untaken)
        self._space = SizeSpace(symbols, main.graph.size_witness)
        # The condition that all the requirements make together.
        self._works: Truth = True
        self._seen_to_work: dict[Hashable, bool] = {}

    def run(self) -> Verdict:
        verdict = self._verdict
        verdict.undecided = self._open_gaps()
        # Unproved simplifications are left undone, so these queries may be cut short.
        budgeted = SizeSpace(verdict.symbols, self._space.near, current_limits().seconds / 8)
        failures = self._failures()
        on_unlikely_paths, gaps = failures_on_unlikely_paths(self._explorer, verdict.paths, failures)
        verdict.undecided += gaps
        verdict.requirements = simplified([*failures, *on_unlikely_paths], budgeted)
        self._works = all_of(constraint.test for constraint in verdict.requirements)
        failing = [path for path in verdict.paths if path.error is not None and not path.is_undecided]
        if self._works is False or self._space.is_impossible(self._works):
            self._fail_everywhere(failing)
        else:
            self._illustrate_requirements()
            self._fail_for_declared_sizes()
            self._judge_wrong_guesses(failing)
            verdict.errors = _one_for_each_line(verdict.errors)
        for path in [path for path in verdict.paths if path.error is None and not path.is_unlikely]:
            self._sample_sizes(path)
            for node in [node for node in path.graph.nodes if node.call.operator.checks_values and node.is_in_own_try]:
                reason = "this call refuses some values inside a `try`, and what follows then was not traced"
                verdict.undecided.append(Gap(path.region, reason, node.place, depends_on_values=True))
            checks = index_checks(path.graph)
            for lookup in [*checks.caught, *checks.guessed]:
                sizes = all_of([path.region, negate(lookup.fits)])
                verdict.undecided.append(Gap(sizes, lookup.reason, lookup.place))
        self._leave_sampled_lines_open()
        if not verdict.errors:
            self._sample_values()
            verdict.undecided += gaps_at_other_counts(self._explorer, verdict.main)
        if not verdict.errors and self._can_trace:
            self._sample_plain_sizes()
        return verdict

    def _open_gaps(self) -> list[Gap]:
        """The gaps that no other path has closed, one for each cause."""
        decided = [path for path in self._verdict.paths if not path.is_undecided and not path.is_unlikely]
        uncovered = [negate(all_of(path.turns)) for path in decided if not self._may_be_passed(path)]
        merged: dict[Hashable, Gap] = {}
        # A gap that the budget does not close stays open.
        budgeted = SizeSpace(self._verdict.symbols, self._space.near, current_limits().seconds / 4)
        for gap in self._gaps:
            if not budgeted.is_impossible(gap.sizes, *([] if gap.depends_on_values else uncovered)):
                key = gap.reason, gap.place and gap.place.position
                old = merged.get(key, gap)
                merged[key] = replace(gap, sizes=any_of([old.sizes, gap.sizes]), pinned=old.pinned | gap.pinned)
        return list(merged.values())

    def _failures(self) -> list[Failure]:
        failures = []
        for path in self._verdict.paths:
            if path.is_unlikely:
                continue
            turns: list[Truth] = []
            conditions = size_guards(path.graph) if path.error is None else path.graph.size_conditions
            for index, condition in enumerate(conditions):
                if index in path.arrivals:
                    turns = [path.arrivals[index]]
                if condition.kind is Kind.REQUIREMENT:
                    failures.append(Failure(list(turns), Constraint(condition.test, condition.place, condition.reason)))
                else:
                    turns.append(condition.test)
            if path.error is not None and not path.is_undecided and not self._is_a_wrong_guess(path):
                reason = getattr(path.error, "reason", None) or f"{type(path.error).__name__}: {path.error}"
                failures.append(Failure(turns, Constraint(False, error_location(path.error), reason)))
        return failures

    def _is_a_wrong_guess(self, path: Path) -> bool:
        """Whether the path fails only on values that the same sizes need not bring."""
        if not any(condition.kind is Kind.VALUE for condition in path.graph.conditions):
            return False
        working = [other for other in self._verdict.paths if other.error is None]
        return any(
            not self._space.is_impossible(other.region, path.region) for other in working
        ) or self._may_be_passed(path)

    def _may_be_passed(self, path: Path) -> bool:
        """Whether the path failed on a guess at its data, and another guess led where the trace could not follow.

        If an operator refused, the other guess must have got further.
        """
        if path.error is None or path.is_undecided or not path.value_branches:
            return False
        unknown = [other for other in self._verdict.paths if other.is_undecided and other.value_branches]
        if is_operators_refusal(path.error):
            unknown = [other for other in unknown if len(other.graph.nodes) > len(path.graph.nodes)]
        return any(not self._space.is_impossible(other.region, path.region) for other in unknown)

    def _fail_everywhere(self, failing: list[Path]) -> None:
        verdict = self._verdict
        verdict.requirements = [Constraint(False, None, "")]
        verdict.errors = _one_for_each_line(list(map(_finding_on, failing)))
        if not verdict.errors:
            verdict.errors = [self._finding_at(verdict.main.graph.size_witness, "the model works for no size")]

    def _illustrate_requirements(self) -> None:
        verdict = self._verdict
        first, rest = verdict.requirements[:_MAX_COUNTEREXAMPLES], verdict.requirements[_MAX_COUNTEREXAMPLES:]
        illustrated = [*map(self._illustrated, first), *rest]
        kept = [self._classified(constraint) for constraint in illustrated if constraint.test not in verdict.doubted]
        verdict.requirements = sorted(kept, key=lambda needed: (needed.may_always_hold, needed.is_corner_case))

    def _classified(self, constraint: Constraint) -> Constraint:
        """Note if no sizes or only a size of 1 were found to break a constraint, or else if it is too long to read."""
        symbols, space = symbols_of(constraint.test), self._space
        if constraint.counterexample is None and space.find(negate(constraint.test)) is NoWitness.UNKNOWN:
            return replace(constraint, may_always_hold=True)
        above_one = [of_atom(symbol) >= 2 for symbol in symbols]
        others = [other.test for other in self._verdict.requirements if other.test is not constraint.test]
        if space.is_impossible(negate(constraint.test), *above_one, *others):
            return replace(constraint, is_corner_case=True)
        if len(constraint.text) <= LONGEST_LINE:
            return constraint
        near = {**space.near, **next(iter(constraint.nearest), {})}
        names = [symbol.name for symbol in symbols]
        return replace(constraint, examples=listed_examples(self._works, names, self._verdict.main.graph, near))

    def _fail_for_declared_sizes(self) -> None:
        for needed in self._verdict.requirements:
            if (sizes := self._excluded_declared_sizes(needed)) is not None:
                is_confirmed = not self._can_trace or (needed.error is not None and needed.counterexample == sizes)
                if not is_confirmed and self._error_at(sizes) is None:
                    self._doubt(needed, sizes)
                    continue
                remark = f"fails at {show_sizes(sizes)}, which was declared; the model needs {needed.text}"
                self._verdict.errors.append(self._finding_at(sizes, remark, needed))

    def _judge_wrong_guesses(self, failing: list[Path]) -> None:
        """Sort failures behind branches on values: an operator's is a fault, unless no values are seen to get there.

        The model's own exception there is no fault.
        """
        unreached: dict[str, tuple[Truth, Finding]] = {}
        for path in filter(self._is_a_wrong_guess, failing):
            if not is_operators_refusal(path.error):
                self._verdict.paths.remove(path)
            elif path.guessed_numbers and self._may_be_passed(path):
                # The guess is undecided already, and says nothing of the values that the model is meant for.
                self._verdict.paths.remove(path)
            elif not is_reached(path):
                finding = _finding_on(path)
                unreached.setdefault(finding.place.position, (path.region, finding))
            else:
                self._verdict.errors.append(_finding_on(path))
        settled = {finding.place.position for finding in self._verdict.errors}
        for position, (region, finding) in unreached.items():
            if position not in settled:
                cause = str(finding).partition("\n")[0]
                reason = f"this line fails on a side of a branch on values that no random values took ({cause})"
                self._verdict.undecided.append(Gap(region, reason, finding.place, depends_on_values=True))

    def _sample_sizes(self, path: Path) -> None:
        """Look for sizes at which values that follow from the sizes fail on the path, or turn off it."""
        verdict, found = self._verdict, find_divergence(path.graph)
        if found is None or verdict.covers(found.sizes) is True:
            return
        for index, gap in enumerate(verdict.undecided):
            if gap.reason.startswith(_NO_FORMULA) and gap.place and gap.place.position == found.place.position:
                # One example tells of a line, on however many paths it lies.
                verdict.undecided[index] = replace(gap, sizes=any_of([gap.sizes, tightest([path.region])]))
                return
        if self._can_trace:
            other = self._explorer.trace(Steering(found.sizes, path.turns))
            needs = all_of(guard.test for guard in size_guards(other.graph))
            works = error_of(other) is None and not found.fails
            if works and self._space.is_impossible(path.region, self._works, negate(needs)):
                # The other side of a branch on computed values, which needs nothing more.
                verdict.paths.append(other)
                return
        shown = show_sizes(found.sizes)
        fails = found.fails or self._error_at(found.sizes) is not None
        if fails and any(_is_declared(symbol, found.sizes) for symbol in verdict.symbols.values()):
            blamed = Constraint(False, found.place, "values that follow from the sizes do not fit here")
            verdict.errors.append(self._finding_at(found.sizes, f"fails at {shown}, which was declared", blamed))
        else:
            outcome = "fails" if fails else "takes another path"
            reason = f"{_NO_FORMULA}; the model {outcome} at {shown}, and perhaps elsewhere"
            verdict.undecided.append(Gap(tightest([path.region]), reason, found.place))

    def _leave_sampled_lines_open(self) -> None:
        """Values that neither their bounds prove nor a sample refutes are undecided, as a loop over a size is."""
        verdict = self._verdict
        working = [path for path in verdict.paths if path.error is None]
        for path in [path for path in working if not path.is_unlikely]:
            lines = unproved_lines(path.graph, [other.graph for other in working])
            branches = [path.graph.conditions[line.branch] for line in lines if line.branch is not None]
            if branches and all_sides_work_alike(self._explorer, path, self._works, self._space):
                proved = [branch for branch in branches if not reads_weights(path.graph, branch)]
                verdict.value_branches = [untaken for untaken in verdict.value_branches if untaken not in proved]
                lines = [line for line in lines if line.branch is None]
            for place, _, names, unproved, _ in lines:
                is_listed = any(gap.place and gap.place.position == place.position for gap in verdict.undecided)
                if not is_listed and not self._space.is_impossible(path.region, self._works, unproved):
                    reason = "the values here follow from the sizes by no formula, so only some sizes were tried"
                    pinned = frozenset(names.intersection(path.graph.size_names))
                    verdict.undecided.append(Gap(all_of([path.region, unproved]), reason, place, pinned=pinned))

    def _sample_plain_sizes(self) -> None:
        """Try each size that is pinned over a wide range, and then all of them together."""
        verdict = self._verdict
        pinned = verdict.pinned
        groups = [[name] for name in pinned[:_MAX_SAMPLED_NAMES]]
        if len(pinned) > 1:
            groups.append(pinned)
        for names in groups:
            # The other sizes stay where the main path works.
            working = self._space.find(self._works, verdict.main.region)
            near = self._space.near if isinstance(working, NoWitness) else working
            samples = sample_sizes(self._explorer, names, self._works, verdict.symbols, near)
            verdict.samples += [each for each in samples if all(each.sizes != old.sizes for old in verdict.samples)]
            if fault := next(filter(None, [self._fault_in(sample, names) for sample in samples]), None):
                verdict.errors.append(fault)
                return

    def _fault_in(self, sample: Sample, varied: Sequence[str]) -> Finding | None:
        """The fault that a failing sample shows, if its declared sizes fail whatever the others are."""
        declared = {
            name: sample.sizes[name] for name in varied if _is_declared(self._verdict.symbols[name], sample.sizes)
        }
        if sample.error is None or not declared:
            return None
        path = self._explorer.trace(Steering(sample.sizes), declared)
        other_turns = [turn for turn in map(Substitution(declared), path.turns) if turn is not True]
        if error_of(path) is None or path.is_undecided or other_turns:
            return None
        return Finding(sample.error, sample.sizes, f"fails at {show_sizes(declared)}, which was declared")

    def _sample_values(self) -> None:
        """List what operators need of values, and report a fault where nearly no values give it."""
        verdict, listed = self._verdict, dict[str, Condition]()
        for path in [path for path in verdict.paths if path.error is None][:_MAX_AUDITS]:
            new = {need.place.position: need for need in reversed(value_requirements(path))}
            if new.keys() <= listed.keys():
                continue
            listed = new | listed
            found = unlikely_requirement(path)
            if found is None:
                continue
            needed = found.condition
            if any(finding.place.position == needed.place.position for finding in verdict.errors):
                continue
            if found.values is None or found.doubt is not None:
                verdict.undecided.append(Gap(path.region, found.doubt or "", needed.place, depends_on_values=True))
                continue
            error = self._explorer.trace(Steering(values=found.values), found.sizes).error if self._can_trace else None
            if error is None or isinstance(error, UndecidedError):
                error = OperatorError(needed.reason)
                error.place = needed.place
            remark = f"fails for nearly all values, as it did for random ones at {show_sizes(found.sizes)}"
            verdict.errors.append(Finding(error, found.sizes, remark.removesuffix(" at "), is_for_most_values=True))
        verdict.value_requirements = [need for need in listed.values() if not is_implied(need, verdict.paths)]
        if verdict.main.error is None and (write := unfit_masked_write(verdict.main)) is not None:
            reason = "this works only if the mask selects as many elements as there are values, as few masks do"
            verdict.undecided.append(Gap(verdict.main.region, reason, write.place, depends_on_values=True))

    def _error_at(self, sizes: Mapping[str, int]) -> Exception | None:
        """What a trace with these plain numbers raises. None if it works, or if there is no function to trace."""
        if not self._can_trace:
            return None
        plain = self._explorer.trace(None, sizes)
        error = error_of(plain)
        if error is None and plain.value_branches:
            error = refusal_on_unlikely_paths(self._explorer, self._verdict.paths, sizes)
        if error is None and (guessed := index_checks(plain.graph).guessed):
            return UndecidedError(guessed[0].reason, place=guessed[0].place)
        if error is None:
            self._verdict.paths.append(plain)
        return error

    def _finding_at(self, sizes: Mapping[str, int], remark: str, constraint: Constraint | None = None) -> Finding:
        known = constraint.error if constraint and constraint.counterexample == sizes else None
        error = known or self._error_at(sizes)
        if error is None:
            error = OperatorError(constraint.reason if constraint else "its requirements contradict each other")
            error.place = constraint.place if constraint else None
        return Finding(error, sizes, remark)

    def _illustrated(self, constraint: Constraint) -> Constraint:
        """Add sizes at which only this constraint fails, the error there, and the nearest sizes that work."""
        space = self._space
        others = [each.test for each in self._verdict.requirements if each is not constraint]
        sizes = space.find(negate(constraint.test), *others)
        if isinstance(sizes, NoWitness):
            return constraint
        names = {symbol.name for symbol in symbols_of(constraint.test)}
        works = self._works_where_decided()
        sizes = self._usual_failure(all_of([negate(constraint.test), *others]), works, names, sizes)
        nearest = space.nearest(works, sizes, names)
        if (squares := self._square_examples(constraint, others)) and self._is_seen_to_work(squares[0]):
            nearest, sizes = [squares[0]], squares[1]
        nearest = [example for example in nearest if self._is_seen_to_work(example)]
        error = self._error_at(sizes)
        if isinstance(error, UndecidedError | UnsupportedOpError):
            return replace(constraint, nearest=nearest)
        if error is None and self._can_trace:
            self._doubt(constraint, sizes)
        place = error_location(error) if error else constraint.place
        return replace(constraint, counterexample=sizes, error=error, nearest=nearest, place=place)

    def _usual_failure(self, fails: Truth, works: Truth, names: set[str], known: dict[str, int]) -> dict[str, int]:
        """Failing sizes next to usual ones that work, above them if possible. Far off, another line may fail first."""
        space, sides = self._space, usual_sides(self._verdict.main.graph)
        working = space.closest(works, {**known, **sides}, [*sides, *sorted(names)])
        if isinstance(working, NoWitness):
            return known
        candidates = space.nearest(fails, working, names) or [known]
        above = [sizes for sizes in candidates if all(sizes[name] >= working[name] for name in names)]
        return min(above or candidates, key=lambda sizes: _distance(sizes, working))

    def _works_where_decided(self) -> Truth:
        """The sizes that are known to work. If there are none, those that are not known to fail."""
        gaps = [gap.sizes for gap in self._verdict.undecided if not gap.depends_on_values]
        decided = all_of([self._works, *map(negate, gaps)])
        return self._works if gaps and isinstance(self._space.find(decided), NoWitness) else decided

    def _is_seen_to_work(self, sizes: Mapping[str, int]) -> bool:
        """Whether a trace with these plain numbers works. For a loaded program, its paths must say so."""
        key = frozenset(sizes.items())
        if key not in self._seen_to_work and self._can_trace:
            plain = self._explorer.trace(None, sizes)
            if plain.error is not None and plain.value_branches and not is_operators_refusal(plain.error):
                # The model rejects the values that were guessed, and may take others.
                plain = self._explorer.working_at(sizes) or plain
            self._seen_to_work[key] = is_sure_to_work(plain)
        return self._seen_to_work[key] if self._can_trace else self._verdict.covers(sizes) is True

    def _square_examples(
        self, constraint: Constraint, others: Sequence[Truth]
    ) -> tuple[dict[str, int], dict[str, int]] | None:
        """Find square sizes that break only this constraint and ones that work, if it has several, like an image."""
        names = sorted(symbol.name for symbol in symbols_of(constraint.test))
        rest = {name: default_value(symbol, ()) for name, symbol in self._verdict.symbols.items()}
        for count in range(2, min(len(names), _MAX_SQUARE_SIDES) + 1):
            # The inputs' last axes first, since a batch comes before the sides.
            for sides in combinations(sorted(names, key=list(rest).index, reverse=True)[:_MAX_SQUARE_SIDES], count):
                squares = Squares(sides, rest, self._verdict.symbols)
                if found := squares.examples(self._works, all_of([negate(constraint.test), *others])):
                    return found
        return None

    def _doubt(self, constraint: Constraint, sizes: Mapping[str, int]) -> None:
        """Mark a requirement as undecided: the model works at sizes that break it, so it must catch the error."""
        verdict, at_sizes = self._verdict, Substitution(sizes)
        conditions = [condition for path in verdict.paths for condition in path.graph.size_conditions]
        broken = [each for each in conditions if each.kind is Kind.REQUIREMENT and not satisfies(at_sizes, each.test)]
        verdict.doubted |= {constraint.test, *[condition.test for condition in broken]}
        self._caught_at.update(condition.place.position for condition in broken)
        reason = "an operator refuses these sizes, but the model went on at the one that was tried"
        verdict.undecided.append(Gap(negate(constraint.test), reason, constraint.place))

    def _excluded_declared_sizes(self, constraint: Constraint) -> Mapping[str, int] | None:
        """Values of the declared sizes at which the model fails, whatever the other sizes are."""
        symbols = sorted(symbols_of(constraint.test), key=lambda symbol: symbol.name)
        ends = [(symbol, int(end)) for symbol in symbols for end in (symbol.low, symbol.high) if end != math.inf]
        trials = [
            {**self._space.near, symbol.name: end} for symbol, end in ends if _is_declared(symbol, {symbol.name: end})
        ]
        if not trials:
            return None
        for sizes in [constraint.counterexample or self._space.find(negate(constraint.test)), *trials]:
            if not isinstance(sizes, NoWitness):
                pinned = [of_atom(symbol) == sizes[symbol.name] for symbol in symbols if _is_declared(symbol, sizes)]
                if pinned and self._space.is_impossible(constraint.test, *pinned):
                    return sizes
        return None


def _distance(first: Mapping[str, int], second: Mapping[str, int]) -> int:
    return sum(abs(size - second[name]) for name, size in first.items())


def _is_declared(symbol: Symbol, sizes: Mapping[str, int]) -> bool:
    """Whether the user said that this value must work. `min=0` alone adds 0, and says nothing of the other values."""
    return sizes.get(symbol.name) == 0 or is_limited(symbol)


def _finding_on(path: Path) -> Finding:
    assert path.error is not None
    on_values = [condition for condition in path.graph.conditions if condition.kind is Kind.VALUE]
    remarks = [f"when {describe(all_of(path.turns))}"] if path.turns else []
    if path.is_unlikely and on_values:
        remarks.append(f"on the other side of the branch on values at {on_values[-1].place.position}")
    return Finding(path.error, path.graph.size_witness, ", ".join(remarks))


def _one_for_each_line(findings: list[Finding]) -> list[Finding]:
    """Keep one finding for each line. If several paths fail there, drop the remark, which would name only one."""
    by_line: dict[Hashable, list[Finding]] = {}
    for finding in findings:
        by_line.setdefault(finding.place.position, []).append(finding)
    return [first if not others else Finding(first.error, first.sizes) for first, *others in by_line.values()]
