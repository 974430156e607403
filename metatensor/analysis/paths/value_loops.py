"""Loops that values end. Only a few rounds are traced, which says little if later code depends on their number."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...core.tape import Node
from ...core.trees import leaves
from ...runtime.locations import SourceLocation
from ...symbolic import symbols_of
from ...values import transfers
from .explorer import Path


def loops_whose_rounds_matter(path: Path, others: Sequence[Path]) -> Iterator[SourceLocation]:
    """Those whose results are joined, or after which a call gets other integers than on one of the `others`."""
    nodes = path.graph.nodes
    for site, branch in path.value_branches.items():
        if branch.span is None:
            continue
        endings = [
            other.graph.nodes[same.span.stop :]
            for other in others
            if (same := other.value_branches.get(site)) is not None
            and same.span is not None
            and len(other.graph.nodes[same.span]) != len(nodes[branch.span])
        ]
        ending = nodes[branch.span.stop :]
        if _are_joined(nodes[branch.span], nodes) or any(_integers_differ(ending, other) for other in endings):
            yield branch.place


def _are_joined(rounds: Sequence[Node], nodes: Sequence[Node]) -> bool:
    made = {value for node in rounds for value in node.outputs}
    # `torch.tensor` fills a tensor with each number that the rounds read, and stacks those.
    read = {symbol for node in rounds for symbol in node.call.binds}
    for node in nodes:
        if node.call.operator.values is transfers.filled and read.intersection(
            symbols_of(node.arguments.get("fill_value"))
        ):
            made.update(node.outputs)
    joins = [node for node in nodes if node.call.operator.values in (transfers.concatenated, transfers.stacked)]
    return any(value in made for node in joins for value in node.inputs)


def _integers_differ(first: Sequence[Node], second: Sequence[Node]) -> bool:
    """As far as the two make the same calls. Where they part, another branch may be the cause."""
    for one, other in zip(first, second):
        if one.operator != other.operator:
            break
        if any(type(a) is int and type(b) is int and a != b for a, b in zip(_arguments(one), _arguments(other))):
            return True
    return False


def _arguments(node: Node) -> list[object]:
    return [*leaves(node.call.args), *[size for value in node.inputs for size in value.shape]]
