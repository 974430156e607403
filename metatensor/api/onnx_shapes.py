"""`shapes` of an ONNX model, whose lines are its nodes."""

from __future__ import annotations

from dataclasses import dataclass

from ..analysis.paths.search import Progress
from ..onnx.annotating import results_on, write_annotated
from ..runtime.foreign_text import printable
from ..runtime.interrupts import interruptible
from ..tracing.blame import internal_errors_as_ours
from ..tracing.target import TraceTarget
from .check import check_source
from .listing import Line, Shapes
from .text import table

_LONGEST_NAME = 60


@dataclass(frozen=True, repr=False)
class NodeShapes(Shapes):
    """Each line is an output of a node: `function` is the node, `source` its operator, and `names` has the tensor."""

    # What each size that values decide stands for.
    legend: list[str]

    def _listing(self) -> str:
        rows = [
            (
                _shortened(line.names[0][0] if line.names else line.function),
                line.source,
                *(line.shapes or ["FAILS HERE"]),
            )
            for line in self.lines
        ]
        return "\n".join([*table(rows, ""), *([""] if self.legend else []), *self.legend])

    def save(self, path: str) -> None:
        """Write a copy of the model in which each of these tensors has its shape declared."""
        found, target = self.report._found, self.report._target
        assert target is not None
        others = [other for other in found.paths if other.error is None and other is not found.main]
        write_annotated(target, found.main, others, path)


def _shortened(name: str) -> str:
    return printable(name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}")


@interruptible
def node_shapes(target: TraceTarget, progress: Progress | None = None) -> NodeShapes:
    """List the tensors of an ONNX model's main graph with their shapes, as far as a fault."""
    report = check_source(target, progress)
    main, lines = report._found.main, []
    with internal_errors_as_ours():
        for value, (label, place, text, *_) in results_on(target, main).items():
            names = [[str(value.name)]]
            lines.append(Line(place.file or "", place.line or 0, str(place.node), label, [text], names, False))
    if (failed := getattr(main.error, "place", None)) is not None and not main.is_undecided:
        label = getattr(main.error, "operator", None) or ""
        lines.append(Line(failed.file or "", failed.line or 0, str(failed.node), label, [], [], True))
    binders = sorted(main.graph.binders.items(), key=lambda binder: binder[1].serial)
    legend = [f"{name} is decided by values, {node.place.with_preposition()}" for name, node in binders]
    return NodeShapes(lines, report, legend)
