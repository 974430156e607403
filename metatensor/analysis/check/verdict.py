"""What a check found, as data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile

from ...graph.graph import checked_sizes
from ...graph.overlaps import may_overlap
from ...runtime.errors import OperatorError
from ...runtime.locations import SourceLocation
from ...symbolic import Condition, Kind, MetaTensorError, Substitution, Symbol, Truth, all_of, negate
from ...symbolic.conditions import tightest
from ...symbolic.limits import current_limits
from ...symbolic.sizes import admits
from ...symbolic.space import SizeSpace
from ...symbolic.substitution import satisfies
from ...symbolic.witness import NoWitness, find_witness
from ...tracing.blame import is_operators_refusal
from ...tracing.model_warnings import ModelWarning
from ..paths.explorer import Path, PathExplorer, error_location, error_of
from ..paths.guards import broken_guard
from ..paths.index_checks import all_guards, index_checks
from ..paths.search import Gap
from ..paths.value_checks import refused_values
from ..paths.value_sides import other_combinations, spare_traces
from .constraints import Constraint, describe
from .general_path import outputs_condition
from .loop_sampling import Sample
from .value_sampling import is_taken, no_draw_passes, value_requirements


class Finding(MetaTensorError):
    """A fault of the model: `error` is what it raises at `sizes`."""

    def __init__(
        self, error: Exception, sizes: Mapping[str, int], remark: str = "", is_for_most_values: bool = False
    ) -> None:
        super().__init__(error)
        self.error, self.sizes, self.remark = error, dict(sizes), remark
        self.place: SourceLocation = error_location(error)
        self.file, self.line = self.place.file, self.place.line
        self.is_for_most_values = is_for_most_values

    def __str__(self) -> str:
        lines = [f"{type(self.error).__name__}: {self.error}".removesuffix(": ")]
        names_its_line = isinstance(self.error, OperatorError) and self.error.place is not None
        if not names_its_line and (where := self.place.with_source()):
            lines.append(f"  {where}")
        if self.remark:
            lines.append(f"  {self.remark}")
        return "\n".join(lines)


@dataclass
class Verdict:
    """The paths of a function, and what they add up to."""

    paths: list[Path]
    # The most general path that works, or else the first.
    main: Path
    # The free sizes of all the paths.
    symbols: dict[str, Symbol]
    value_branches: list[Condition]
    requirements: list[Constraint] = field(default_factory=list)
    errors: list[Finding] = field(default_factory=list)
    undecided: list[Gap] = field(default_factory=list)
    # Plain sizes that were tried where no path covers all.
    samples: list[Sample] = field(default_factory=list)
    warnings: list[ModelWarning] = field(default_factory=list)
    # What operators need of the values of tensors, once for each line.
    value_requirements: list[Condition] = field(default_factory=list)
    # Requirements of operators whose refusal the model was seen to survive.
    doubted: set[Truth] = field(default_factory=set)
    # If loops were proved: the explorer that makes paths with general rounds, and some paths without any.
    inductive_explorer: PathExplorer | None = None
    unabridged: list[Path] = field(default_factory=list)

    @property
    def program_paths(self) -> list[Path]:
        """The paths that can be run and saved: the most general one, and then the others that work."""
        first, *others = self.unabridged or [self.main, *self.paths]
        return [first, *[path for path in others if path.error is None and path is not first]]

    @property
    def pinned(self) -> list[str]:
        """The sizes that `samples` vary."""
        return sorted({name for gap in self.undecided for name in gap.pinned})

    @property
    def is_sampled(self) -> bool:
        """Whether samples stand in for all that is undecided."""
        return bool(self.samples) and all(gap.pinned for gap in self.undecided)

    @property
    def main_where(self) -> str | None:
        """The condition under which sizes take the main path. None if all do that work."""
        is_alone = not self.undecided and all(
            path.error or set(path.turns) == set(self.main.turns) for path in self.paths
        )
        return None if is_alone or not self.main.turns else describe(tightest(self.main.turns))

    @property
    def program_where(self) -> str | None:
        """As `main_where`, for the first of `program_paths`."""
        return describe(tightest(self.unabridged[0].turns)) if self.unabridged else self.main_where

    @cached_property
    def outputs_where(self) -> str | None:
        """The condition under which the outputs are those of `main`. None if they are wherever the model works."""
        space = SizeSpace(self.symbols, self.main.graph.size_witness, current_limits().seconds / 8)
        return outputs_condition(self.main, self.paths, self.undecided, space)

    @property
    def assumptions(self) -> list[str]:
        """What was chosen for the user, and what was guessed."""
        sentences = list(self.main.graph.memory.assumptions)
        working = [path for path in self.paths if path.error is None]
        if lines := dict.fromkeys(place.position for path in working for place in path.unpinned_at):
            sentences.append(
                f"Installed code makes text or a key of a size or a value at {', '.join(lines)}. That is taken not to "
                "change what the model computes."
            )
        if assumed := sorted({clause for path in self.paths for clause in index_checks(path.graph).assumptions}):
            sentences.append(f"To bound indices, it is assumed that {' and '.join(assumed)}.")
        lookups = [place for path in self.paths for place in index_checks(path.graph).in_installed_try]
        if lines := dict.fromkeys(place.position for place in lookups):
            sentences.append(
                f"Installed code looks indices up inside a `try` at {', '.join(lines)}. It is taken not to go on when "
                "they are out of range."
            )
        return sentences

    def holds(self, sizes: Mapping[str, int], explorer: PathExplorer) -> bool | None:
        """Whether the function works at these sizes, or None if not even a trace at them can tell."""
        bound = checked_sizes(self.symbols, sizes)
        if not all(admits(self.symbols[name], size) for name, size in bound.items()):
            return None
        answer = self.covers(bound)
        working = list(self._working_at(bound)) if answer else []
        # All the values that can occur may break a requirement, or take a side that fails or was not traced.
        if answer and all(no_draw_passes(path, bound) or is_taken(path, bound) is False for path in working):
            return None
        if explorer.can_trace and any(may_overlap(path.graph) for path in working):
            # Eager refuses some writes whose operands overlap, which the rules see only with plain sizes.
            plain = explorer.trace(None, bound)
            if is_operators_refusal(plain.error) and not plain.is_undecided:
                return None if plain.value_branches else False
        if answer is not None or explorer.target is None:
            return answer
        plain = explorer.trace(None, bound)
        if plain.is_undecided or plain.guessed_numbers or self._depends_on_values(bound):
            return None
        if plain.error is not None or refused_values(plain.graph, {}) is not None:
            return None if plain.value_branches else False
        # Where a fault lies behind a branch on values, the one side that was traced says little.
        if value_requirements(plain) or (plain.value_branches and self.errors):
            return None
        # The trace may have guessed at a count that these sizes settle, such as that of a constant mask.
        if broken_guard(plain.graph, bound) or _fails_for_some_values(explorer, plain):
            return None
        fits = index_checks(plain.graph).hold(plain.graph, bound)
        return None if fits is False and plain.value_branches else fits

    def covers(self, sizes: Mapping[str, int]) -> bool | None:
        """Whether the model works at these sizes by the paths that were traced, or None if they cannot tell."""
        if self._depends_on_values(sizes):
            return None
        answers: set[bool | None] = set()
        failing, unreached, unmet = [], [], set()
        for path in self.paths:
            broken = broken_guard(path.graph, {name: sizes[name] for name in path.graph.size_names})
            if not _values_can_meet(path, sizes, {Kind.VALUE}):
                unreached.append(path)
                continue
            if broken is None and not path.is_undecided and path.error is not None:
                failing.append(path)
            elif broken is None and not path.is_undecided:
                works = _values_can_meet(path, sizes, {Kind.VALUE, Kind.REQUIREMENT})
                if not works and path.value_branches:
                    # Other sides of its branches, which were not all traced together, may need less of the values.
                    answers.add(None)
                else:
                    works = works and refused_values(path.graph, sizes) is None
                    answers.add(works and index_checks(path.graph).hold(path.graph, sizes))
            elif isinstance(broken, Condition) and broken.kind is Kind.REQUIREMENT:
                answers.add(None if broken.test in self.doubted or _follows_a_count(path, broken) else False)
                unmet.add(broken.test)
        if failing:
            answers.add(False if answers or _take_all_values(failing, sizes) else None)
        # Values that cannot take one of a path's branches may take its others, in a combination that was not traced.
        others = [path for path in unreached if path.error is None and len(path.value_branches) > 1]
        if answers == {False} and any(unmet.isdisjoint(path.tests) for path in others):
            return None
        # What fails on one side of a branch on values may work on the other, where that was not traced for these sizes.
        if answers == {False} and any(path.value_branches for path in self.paths) and any(self._gaps_at(sizes)):
            return None
        if True in answers and any(finding.is_for_most_values for finding in self.errors):
            return None
        return answers.pop() if len(answers) == 1 else None

    def _working_at(self, sizes: Mapping[str, int]) -> Iterator[Path]:
        for path in self.paths:
            own = {name: sizes[name] for name in path.graph.size_names}
            works = path.error is None and broken_guard(path.graph, own) is None
            if works and _values_can_meet(path, sizes, {Kind.VALUE}):
                yield path

    def _depends_on_values(self, sizes: Mapping[str, int]) -> bool:
        return any(gap.depends_on_values for gap in self._gaps_at(sizes))

    def _gaps_at(self, sizes: Mapping[str, int]) -> Iterator[Gap]:
        at_sizes = Substitution(sizes)
        return (gap for gap in self.undecided if satisfies(at_sizes, gap.sizes))


def _fails_for_some_values(explorer: PathExplorer, plain: Path) -> bool:
    """Whether a trace at plain sizes works only thanks to the sides that it took at branches on values."""
    if not plain.value_branches:
        return False
    most = len(plain.value_branches) + spare_traces(plain.graph)
    for other in other_combinations(explorer, [plain], most):
        if other.is_undecided or is_operators_refusal(error_of(other)) or value_requirements(other):
            return True
    return is_taken(plain, plain.graph.size_witness) is False


def _follows_a_count(path: Path, needed: Condition) -> bool:
    """Whether a count became a Python number before a requirement. With another of its values, that may not arise."""
    counts = {branch.place for branch in path.value_branches.values() if branch.is_count}
    earlier = takewhile(lambda condition: condition is not needed, path.graph.conditions)
    return any(condition.kind is Kind.VALUE and condition.place in counts for condition in earlier)


def _take_all_values(paths: list[Path], sizes: Mapping[str, int]) -> bool:
    """Whether no values at these sizes lead past all of the paths, to a side of a branch that was not traced."""
    others: list[Truth] = []
    symbols: dict[str, Symbol] = {}
    for path in paths:
        others.append(negate(all_of(each.test for each in path.graph.conditions if each.kind is Kind.VALUE)))
        others += path.graph.value_limits
        symbols |= path.graph.symbols
    fixed = {name: size for name, size in sizes.items() if name in symbols}
    return find_witness(others, symbols, fixed, fixed) is NoWitness.IMPOSSIBLE


def _values_can_meet(path: Path, sizes: Mapping[str, int], kinds: set[Kind]) -> bool:
    """Whether values may meet these kinds of conditions at the sizes. No 3 elements give a top 5, for example."""
    graph = path.graph
    on_values = [condition for condition in all_guards(graph) if condition.reads_values and condition.kind in kinds]
    tests = [condition.test for condition in on_values if not path.reads_computed_value(condition)]
    if not tests:
        return True
    fixed = {name: sizes[name] for name in graph.size_names}
    found = find_witness([*tests, *graph.value_limits], graph.symbols, {**graph.witness, **fixed}, fixed)
    return found is not NoWitness.IMPOSSIBLE
