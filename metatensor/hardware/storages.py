"""Where eager's kernels allocate their results otherwise than the traced operators say: larger, or not at all."""

from __future__ import annotations

from collections.abc import Sequence

from ..core.devices import CPU
from ..core.kernels import REDUCE_NONE
from ..core.tape import Call, Node
from ..core.trees import layouts_in
from ..symbolic import Size, maximum
from .lstm import Lstm, runs_on_onednn

# These compute a loss for every element into their result, and then shrink it to the mean or the sum.
_SHRINKING_LOSSES = ("mse_loss", "smooth_l1_loss", "soft_margin_loss", "binary_cross_entropy")
# For each unit, a step of an LSTM outside oneDNN keeps four gates, the cell, its tanh and the output.
_KEPT_BY_A_STEP = 7
_OVERSIZED = frozenset([*_SHRINKING_LOSSES, "recurrent_layer"])
_SCATTERS = ("scatter_add", "scatter.src", "index_put", "index_add", "index_copy")


def oversized_storage(call: Call, position: int) -> Size | None:
    """Return the bytes that the CPU's kernel allocates for a result, or None if they are those of its layout."""
    if call.operator.name not in _OVERSIZED or (result := call.layouts[position]).device != CPU:
        return None
    arguments = call.arguments
    if call.operator.name in _SHRINKING_LOSSES:
        if arguments["reduction"] == REDUCE_NONE:
            return None
        return maximum(1, *[layout.numel for layout in layouts_in(call.args[:2])]) * result.dtype.itemsize
    is_workspace = position == len(call.layouts) - 1 and arguments["keeps_steps"]
    if not is_workspace or arguments["kind"] != "lstm":
        return None
    lstm = Lstm.of(arguments["input"], arguments["w_ih"])
    if runs_on_onednn(arguments["input"], "lstm", arguments["w_hr"]):
        return lstm.workspace
    projected = 0 if arguments["w_hr"] is None else arguments["w_hr"].shape[0]
    return lstm.steps * lstm.batch * (_KEPT_BY_A_STEP * lstm.units + projected) * lstm.itemsize


def in_place_deadline(node: Node, step: int, maker: Node, nbytes: Size) -> int:
    """Return the step by which a call's first operand must be freed for eager to have written into it, or -1 if none.

    `maker` allocated that operand's `nbytes`. PyTorch goes out of place for tensor subclasses in a few composites and
    in autograd. Only these patterns are put right, since eager itself goes out of place in others, as for a tied
    embedding.
    """
    name, layout, in_backward = node.call.operator.name, node.inputs[0].layout, node.context.in_backward
    if (name != "add.Tensor" and name not in _SCATTERS) or layout.dtype is not node.outputs[0].layout.dtype:
        return -1
    if name in _SCATTERS:
        return step + 2 if in_backward and maker.operator in ("new_zeros", "zeros") else -1
    if len(node.inputs) < 2 or node.inputs[1].storage is node.inputs[0].storage:
        return -1
    if in_backward and node.scope is None:
        # Gradients add up in place unless the first is a view, whose base holds the storage too.
        fits = node.inputs[0] in maker.outputs and (layout.nbytes == nbytes) is True
    else:
        # One Python call that multiplies and then adds: `linear` with a bias, or attention with a mask.
        is_composite = maker.operator in ("mm", "bmm") and maker.has_site_of(node)
        fits = is_composite and (layout.nbytes == node.outputs[0].layout.nbytes) is True
    return step + 1 if fits else -1


def spares_indices(nodes: Sequence[Node], step: int, freed: int) -> bool:
    """Whether a call spells out the CPU's `max_pool1d`, whose kernel finds no indices if they are `freed` at once."""
    node = nodes[step]
    if node.operator != "max_pool2d_with_indices" or not step or freed > step + 3 or node.outputs[0].device != CPU:
        return False
    return nodes[step - 1].operator == "unsqueeze" and nodes[step - 1].has_site_of(node)
