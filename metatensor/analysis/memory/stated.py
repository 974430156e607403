"""The sentences that go with a figure: what was assumed for it, and what to beware of."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from ...core.memory_annotations import PARAMETERS
from ...graph.graph import Graph, show_sizes
from ...hardware.assumptions import ONEDNN, varies_with_processor, workspace_assumptions
from ...hardware.cards import card_of
from ...runtime.locations import SourceLocation
from ...symbolic import Substitution
from .budgets import show_bytes
from .doubtful_calls import live_without_scratch
from .estimate import Peak

# A dtype that holds less than this share of the weights' bytes, as that of norms does, is not named.
# Nor is scratch that is less than this share of the peak.
_NAMED_SHARE = 0.01
_ONNX_LIFETIMES = (
    "Each tensor is freed after its last use, and transposes, slices and broadcasts are views. A runtime's own arena, "
    "fusions, scratch and GPU context are not modelled."
)


def assumptions_of(peak: Peak, forced: Mapping[str, int], value_branches: Sequence[SourceLocation]) -> list[str]:
    """`forced` has the sizes that the user left out, since only one value works."""
    graph, sentences = peak.path.graph, []
    if peak.path.devices[0].startswith("cuda"):
        card = card_of(graph)
        named = f"{card.name} (compute capability {'.'.join(map(str, card.capability))})"
        sentences.append(f"The card is {named}." if graph.memory.card else f"No card was chosen, so it is {named}.")
    if dtypes := _dtypes_of_weights(peak):
        sentences.append(f"The weights are {' and '.join(dtypes)}.")
    sentences += [*graph.memory.assumptions, *workspace_assumptions(graph)]
    if graph.memory.library == "ONNX":
        sentences.append(_ONNX_LIFETIMES)
    if loops := dict.fromkeys(repeat.place.position for repeat in graph.repeats):
        sentences.append(
            f"Four rounds of the loop at {', '.join(loops)} stand for all. What the others keep counts as one tensor "
            "for each operator, so the allocator's segments are approximate."
        )
    if forced:
        sentences.append(f"The model works only at {show_sizes(forced)}.")
    if peak.least != peak.most:
        sentences.append("Sizes that depend on the values of tensors are taken where they need the most.")
    places = dict.fromkeys(place.position for place in value_branches)
    return sentences + [f"Values decide the branch at {place}; the side that needs more is taken." for place in places]


def scratch_sentences(peak: Peak) -> list[str]:
    """How much of the peak is modelled scratch, and whether kernels run whose scratch varies with the machine."""
    path = peak.path
    device = path.fullest_device(peak.sizes)
    nbytes = peak.most - max(live_without_scratch(peak, device))
    clauses = []
    if nbytes > _NAMED_SHARE * peak.most:
        clauses.append(f"{show_bytes(nbytes)} of the peak ({nbytes / peak.most:.0%}) is kernels' modelled scratch")
    if device == "cpu" and path.graph.memory.library is None and any(map(varies_with_processor, path.scratch)):
        clauses.append(ONEDNN)
    return [f"{'. '.join(clauses)}; --measure or measured() finds the real figure."] if clauses else []


def _dtypes_of_weights(peak: Peak) -> list[str]:
    """From the one that takes the most bytes."""
    at_sizes, nbytes = Substitution(peak.sizes), Counter[str]()
    end = max(len(peak.path.graph.nodes), 1)
    weights = [buffer for buffer in peak.path.buffers if buffer.kind == PARAMETERS]
    for each in [weight for weight in weights if weight.freed >= end] or weights:
        if each.layout is not None:
            nbytes[str(each.layout.dtype)] += at_sizes(each.nbytes)
    return [dtype for dtype, count in nbytes.most_common() if count > _NAMED_SHARE * nbytes.total()]


def warnings_of(graph: Graph, sizes: Mapping[str, int]) -> list[str]:
    """Where the figure is right, but probably not for what the user wants to do."""
    return [
        f"{name}={sizes[name]} is past the {limit:,} positions that the model's config allows."
        for name, limit in graph.memory.position_limits.items()
        if sizes.get(name, 0) > limit
    ]
