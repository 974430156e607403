"""A short audit for a training step whose model has been audited through all passes of another step.

An audit looks for code that treats a symbol otherwise than a number. A step's options can lead to such code, as
checkpointing does where it turns the KV cache off. But they do so in the first pass, and the others repeat it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ..analysis.memory.estimate import audited_path
from ..analysis.paths.audit import audit
from ..analysis.paths.explorer import Path, PathExplorer
from ..api.memory import Memory, memory_of
from ..api.program import Program
from ..symbolic import Kind
from ..torch.steps.steps import STEPS, first_pass_only
from ..tracing.target import TraceTarget
from .model import TRACED_PASSES


def memory_of_variant(target: TraceTarget) -> Memory:
    """As `memory_of`, with the short audit."""
    return memory_of(Program([audited_path(PathExplorer(target), _audit_first_pass)], target))


def _audit_first_pass(explorer: PathExplorer, path: Path, thorough: bool) -> bool:
    """As `audit`, up to the end of the first backward pass if the passes are known to be alike."""
    assert explorer.target is not None
    graph = path.graph
    passes = STEPS * min(graph.memory.passes or 1, TRACED_PASSES)
    has_one_backward_each = len(graph.backward_boundaries) == 2 * passes
    # Later passes may guess otherwise at values.
    has_guesses = path.value_branches or any(condition.kind is Kind.VALUE for condition in graph.conditions)
    if has_guesses or not has_one_backward_each:
        return audit(explorer, path, thorough)
    return audit(_FirstPassExplorer(explorer.target), _first_pass_of(path), thorough)


class _FirstPassExplorer(PathExplorer):
    def with_plain_sizes(self, path: Path, sizes: Mapping[str, int]) -> Path:
        with first_pass_only():
            return _first_pass_of(super().with_plain_sizes(path, sizes))


def _first_pass_of(path: Path) -> Path:
    graph = path.graph
    end = graph.backward_boundaries[1] if graph.backward_boundaries else len(graph.nodes)
    return replace(path, graph=replace(graph, nodes=graph.nodes[:end], result=None))
