"""Results as plain data, for `--json`."""

from __future__ import annotations

from typing import Any

from ..analysis.check.verdict import Finding
from ..analysis.memory.summary import summarize
from ..analysis.rows.independence import Independence
from ..api.breakdown import Breakdown
from ..api.check import Report, shown_graph, summary_where
from ..api.memory import EAGER_FORMULA, Fit, Memory, formula_of, general_assumptions, path_at
from ..api.program import Program, graph_of
from ..api.shapes import Shapes
from ..graph.graph import Graph
from ..hardware import evidence
from ..hardware.cards import card_of
from ..hardware.servers import VLLM
from ..runtime.locations import SourceLocation
from .formulas import conditions_of

Data = dict[str, Any]


def place_data(place: SourceLocation | None) -> Data:
    place = place or SourceLocation()
    node = {} if place.node is None else {"node": place.node}
    return {"file": place.file, "line": place.line, "module": place.scope and place.scope.path, **node}


def program_data(program: Program) -> Data:
    return _graph_data(graph_of(program))


def _graph_data(graph: Graph) -> Data:
    return {
        "name": graph.name,
        "inputs": {given.name: repr(given.value) for given in graph.user_inputs},
        "outputs": {name or "output": repr(value) for name, value in graph.output_values.items()},
    }


def finding_data(finding: Finding) -> Data:
    return {
        "type": type(finding.error).__name__,
        "message": str(finding),
        "operator": getattr(finding.error, "operator", None),
        "operands": [operand.spec for operand in getattr(finding.error, "operands", ())],
        "sizes": finding.sizes,
        **place_data(finding.place),
    }


def independence_data(found: Independence) -> Data:
    mixing = found.mixing
    return {
        "verdict": found.verdict,
        "operator": mixing and mixing.operator,
        "reason": mixing and mixing.sentence,
        **place_data(mixing.place if mixing else None),
        "reduced_outputs": found.reduced_outputs,
        "value_branches": list(map(place_data, found.branches)),
    }


def check_data(report: Report, with_summary: bool = False, depth: int | None = None) -> Data:
    details = [
        {
            "condition": constraint.text,
            **place_data(constraint.place),
            "counterexample": constraint.counterexample,
            "error": constraint.error and str(constraint.error),
            "nearest": constraint.nearest,
        }
        for constraint in report.requirements
    ]
    data = {
        "ok": report.ok,
        "verdict": report.verdict,
        **_graph_data(shown_graph(report)),
        "outputs_where": report.outputs_where,
        "constraints": [constraint.text for constraint in report.requirements],
        "constraint_details": details,
        "errors": list(map(finding_data, report.errors)),
        "warnings": report.warnings,
        "undecided": [
            {"sizes": str(gap.sizes), "reason": gap.reason, **place_data(gap.place)} for gap in report.undecided
        ],
        "samples": [{"sizes": sample.sizes, "error": sample.error and str(sample.error)} for sample in report.samples],
        "value_branches": [place_data(branch.place) for branch in report.value_branches],
        "independent": report.independent,
        "independence": {name: independence_data(finding) for name, finding in report.independence.items()},
        "paths": report.path_count,
        "assumptions": report.assumptions,
    }
    if with_summary:
        data["summary"] = [vars(row) for row in summarize(shown_graph(report), depth)]
        data["summary_where"] = summary_where(report)
    return data


def shapes_data(shapes: Shapes) -> Data:
    return check_data(shapes.report) | {"lines": list(map(vars, shapes.lines))}


def memory_data(memory: Memory, at: Breakdown | None, expandable_segments: bool = False) -> Data:
    path = path_at(memory, {} if at is None else at.sizes)
    data = {
        **program_data(memory.program),
        "device": memory.device if at is None else at.device,
        "parameters": memory.parameter_count,
        "formula": formula_of(path, {}),
        "conditions": conditions_of(path.graph),
        "assumptions": general_assumptions(memory) if at is None else at.assumptions,
        "warnings": [] if at is None else at.warnings,
        "value_branches": list(map(place_data, memory.value_branches)),
    }
    if memory._main.has_compiled_code or (at is not None and (at.is_compiled or at.left_eager)):
        data |= {"compiled": at is not None and at.is_compiled, "left_eager": at.left_eager if at else EAGER_FORMULA}
    if at is None:
        return data
    data |= {
        "sizes": at.sizes,
        "peak": at.peak,
        "peak_range": at.peak_range,
        "by_kind": at.by_kind,
        "kv_cache_bytes_per_token": at.cache_bytes_per_token,
        "kv_cache_mean_bytes_per_token": at.mean_cache_bytes_per_token,
        "by_device": at.by_device,
        "by_module": at.by_module,
        "largest_tensors": [
            {"bytes": tensor.nbytes, "kind": tensor.kind, "tensor": tensor.description, **place_data(tensor.place)}
            for tensor in at.largest_tensors()
        ],
        "executor_peak": at.executor_peak,
        "flops": at.flops,
        "seconds": at.seconds,
        "throughput": at.throughput,
        "seconds_by_module": at.seconds_by_module,
    }
    if (server := path.graph.memory.server) is not None:
        data["server"] = {"follows": VLLM, **server.settings._asdict()}
        data["seconds_to_first_token"] = at.seconds_to_first_token
        data["seconds_between_tokens"] = at.seconds_between_tokens
        data["least_eager_seconds"] = at.least_eager_seconds
    if at.measured_on is not None or at.unmeasured:
        data |= {"measured_on": at.measured_on, "unmeasured": [call._asdict() for call in at.unmeasured]}
    if at.overheads:
        overheads = [overhead._asdict() for overhead in at.overheads]
        data["cuda"] = {
            "gpu": card_of(path.graph).name,
            **at.allocator(expandable_segments)._asdict(),
            "overheads": overheads,
            "total": at.total(expandable_segments),
            # That is of this estimate. The next key is of the model that made it.
            "compared_with_a_card": False,
            "model_compared_with_cards": {
                "closely": evidence.COMPARED,
                "roughly": evidence.ROUGHLY_COMPARED,
                "not_at_all": evidence.NOT_COMPARED,
            },
        }
    return data


def fit_data(fit: Fit, varied: str | None) -> Data:
    largest = {} if varied is None else {"fit": {varied: fit.largest}, "fit_limit": {varied: fit.limit}}
    return {**largest, "budget": fit.capacity, "fits": fit.fits}
