"""`check`, and the `Report` that it returns."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..analysis.check.constraints import Constraint
from ..analysis.check.judging import judge
from ..analysis.check.loop_sampling import Sample
from ..analysis.check.usual_sizes import batch_names
from ..analysis.check.verdict import Finding, Verdict
from ..analysis.paths.explorer import PathExplorer
from ..analysis.paths.search import Gap, Progress, explore_all
from ..analysis.rows.independence import Independence, independence_of
from ..graph.graph import Graph
from ..runtime.interrupts import interruptible
from ..symbolic import Condition, SpecError
from ..symbolic.conditions import conjuncts
from ..tracing.blame import internal_errors_as_ours
from ..tracing.target import TraceTarget
from .annotations import target_of
from .program import Program, graph_of, outputs_of

if TYPE_CHECKING:
    import sympy


class Report:
    """What `check` found. Printing it gives the verdict with its reasons."""

    def __init__(self, found: Verdict, target: TraceTarget | None) -> None:
        self._found, self._target = found, target

    @property
    def verdict(self) -> str:
        """`"fault"` if the model works for no size or fails for sizes that were declared, `"undecided"` if some
        sizes could not be covered, and else `"ok"`, perhaps with `constraints`.
        """
        if self.errors:
            return "fault"
        return "undecided" if self.undecided else "ok"

    @property
    def ok(self) -> bool:
        """Whether the verdict is `"ok"`."""
        return self.verdict == "ok"

    @property
    def errors(self) -> list[Finding]:
        """The faults, each with the exception, the sizes at which it is raised, and the line."""
        return self._found.errors

    @property
    def requirements(self) -> list[Constraint]:
        """The conditions that sizes must meet, each with its text, its line and sizes that break it."""
        return self._found.requirements

    @cached_property
    def constraints(self) -> list[sympy.Basic]:
        """`requirements` as sympy conditions."""
        from ..symbolic.export import to_sympy

        return [to_sympy(part) for constraint in self.requirements for part in conjuncts(constraint.test)]

    @property
    def warnings(self) -> list[str]:
        """Likely bugs that do not change the verdict, such as a size that works for one value only."""
        from .text import warning_text

        return list(map(warning_text, self._found.warnings))

    @property
    def undecided(self) -> list[Gap]:
        """The sizes that were not covered, each with the cause."""
        return self._found.undecided

    @property
    def samples(self) -> list[Sample]:
        """The plain sizes that were tried where `undecided` is due to a loop over a size, each with its `error`."""
        return self._found.samples

    @property
    def value_branches(self) -> list[Condition]:
        """The branches on values that were followed on one side only, and what operators need of values."""
        return [*self._found.value_branches, *self._found.value_requirements]

    @property
    def assumptions(self) -> list[str]:
        """What was chosen for you, and what was guessed, as about installed code."""
        return self._found.assumptions

    @cached_property
    def independence(self) -> dict[str, Independence]:
        """For each free size, whether its rows are independent, or else the operator and line that mix them."""
        with internal_errors_as_ours():
            return independence_of(self._found)

    @property
    def independent(self) -> list[str]:
        """The sizes over which `Program.map` can run: each output has their rows apart, or is a reduction over them."""
        return [name for name, finding in self.independence.items() if finding.verdict == "independent"]

    @cached_property
    def program(self) -> Program:
        """The most general path that works. If none does, the first path as far as it got.

        Where a loop over a size was proved, it has all the rounds of one short length.
        """
        return Program(self._found.program_paths[:1], self._target)

    @property
    def outputs(self) -> Any:
        """The result of the most general path, with MetaTensors in it. See `outputs_where`."""
        return outputs_of(self._found.main.graph)

    @property
    def outputs_where(self) -> str | None:
        """The condition under which `outputs` is right, in words. None if it is wherever the model works."""
        with internal_errors_as_ours():
            return self._found.outputs_where

    @property
    def program_where(self) -> str | None:
        """The condition under which sizes take the path of `program`. None if all do that work."""
        return self._found.program_where

    @property
    def path_count(self) -> int:
        """The number of paths that the verdict rests on."""
        return len(self._found.paths)

    def holds(self, /, **sizes: int) -> bool | None:
        """Whether the function works at these sizes, or None if not even a trace at them can tell."""
        with internal_errors_as_ours():
            return self._found.holds(sizes, PathExplorer(self._target))

    def all_paths(self) -> Program:
        """One program with every path that works."""
        paths = self._found.program_paths
        if any(path.arrivals for path in self._found.paths):
            # A program cannot join paths, so it needs the combinations of their sides.
            explorer = PathExplorer(self._target)
            explorer.may_join = False
            paths = [*paths, *[path for path in explore_all(explorer).paths if path.error is None]]
        return Program(paths, self._target)

    def dynamic_shapes(self) -> dict[str, Any]:
        """What `torch.export.export` takes as `dynamic_shapes` for the same arguments."""
        from ..torch.exported.dynamic_shapes import dynamic_shapes

        if self.errors:
            raise SpecError(f"a model with a fault has no sizes to export: {self.errors[0]}")
        if self._target is None:
            raise SpecError("a saved program cannot be exported; check its model")
        return dynamic_shapes(self._target, graph_of(self.program), [needed.test for needed in self.requirements])

    def summary(self, depth: int | None = None) -> str:
        """The module tree down to `depth`, with output shapes, bytes, parameters and FLOPs."""
        from .text import summary_text

        return summary_text(self._found, depth)

    def text(self, verbose: bool = False) -> str:
        """The report as it prints. With `verbose`, it says of every size whether its rows are independent."""
        from .text import verdict_text

        return verdict_text(self._found, self.independence if verbose else self._mixing_over_batch())

    def _mixing_over_batch(self) -> dict[str, Independence]:
        with internal_errors_as_ours():
            found = independence_of(self._found, batch_names(self._found.main.graph))
        return {name: finding for name, finding in found.items() if finding.verdict == "mixed"}

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        from .notebook import verdict_tables

        return verdict_tables(self._found, self._mixing_over_batch())


@interruptible
def check(function: Callable[..., Any] | Program, /, *args: Any, **kwargs: Any) -> Report:
    """Trace every side of every branch on sizes, and say for which sizes `function` works.

    With no arguments, jaxtyping annotations supply the inputs. A loaded `Program` is checked as it stands.
    """
    return check_source(function if isinstance(function, Program) else target_of(function, args, kwargs))


@interruptible
def check_source(source: TraceTarget | Program, progress: Progress | None = None, proves_loops: bool = True) -> Report:
    """Check a trace target or a program, and report progress on the way."""
    explorer = source._explorer() if isinstance(source, Program) else PathExplorer(source)
    with internal_errors_as_ours():
        return Report(judge(explorer, progress, proves_loops), explorer.target)


def shown_graph(report: Report) -> Graph:
    """The graph whose outputs and summary a report shows. It may be abridged."""
    return report._found.main.graph


def summary_where(report: Report) -> str | None:
    """The condition under which sizes take the path of `shown_graph`. None if all do that work."""
    return report._found.main_where


def runnable_program(report: Report) -> Program | None:
    """Every path that works, unless the model has a fault or no path came to a result."""
    has_result = report.ok or (not report.errors and graph_of(report.program).result is not None)
    return report.all_paths() if has_result else None
