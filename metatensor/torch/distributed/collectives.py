"""PyTorch's collective operators, as one rank sees them: what they allocate, with values that no trace can know."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import torch_private
from ...core.memory_annotations import TEMPORARIES, Transfer
from ...core.tape import has_handle
from ...hardware.fusion import COLLECTIVE
from ...hardware.nccl import count_communicators
from ...torch_private import OpOverload
from ...tracing.dispatch import current
from ..cuda.streams import is_on_side_stream
from ..engine.conversion import is_on_modelled_gpu
from ..engine.fake_tensor import ADAPTER
from ..engine.operators import NAMESPACE_HANDLERS
from ..engine.symbols import term_of
from ..engine.trace_state import trace_state

# The kind of collective for the start of an operator's name, without its underscores. The first match counts.
_KINDS = {
    **{"allreduce": "all_reduce", "allgather": "all_gather", "reducescatter": "reduce_scatter"},
    **{"alltoall": "all_to_all", "monitoredbarrier": "barrier"},
    **{name: name for name in ("broadcast", "reduce", "gather", "scatter", "barrier", "send", "recv")},
}
# These take a list of inputs or one, after their outputs.
_WITH_INPUTS = ("all_gather", "reduce_scatter", "all_to_all", "gather")


class CollectiveCall(NamedTuple):
    """A collective in the terms that are the same for each of its operators."""

    kind: str
    group: torch.distributed.ProcessGroup
    # The whole of what is exchanged, and the first tensor that this rank puts in.
    tensors: Sequence[Tensor]
    sent: Tensor
    # The one rank that sends, by its number in the group.
    source: int | None = None
    # The other side of a send or a receive, by its number in the group, and what they are matched by.
    peer: int | None = None
    tag: int = 0

    @property
    def has_one_size(self) -> bool:
        """Whether `tensors` must have as many elements on every rank."""
        return self.kind in ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")


def _announce(kind: str, group: Any, tensors: Sequence[Tensor], sent: Tensor, **sides: Any) -> None:
    if (listener := trace_state().on_collective) is not None:
        group = torch_private.process_group_named(group) if isinstance(group, str) else group
        listener(CollectiveCall(kind, group, tensors, sent, **sides))


def _announce_in_place(overload: OpOverload, args: Sequence[Any], group: object) -> None:
    name = overload.overloadpacket.__name__.replace("_", "")
    kind = next((kind for start, kind in _KINDS.items() if name.startswith(start)), name)
    outputs = torch_private.tree_leaves(args[0])
    inputs = torch_private.tree_leaves(args[1]) if kind in _WITH_INPUTS else outputs
    named = dict(zip([argument.name for argument in torch_private.schema_of(overload).arguments], args))
    source = named["root_rank"] if kind in ("broadcast", "scatter") else None
    if inputs:
        whole, peer = inputs if kind == "reduce_scatter" else outputs or inputs, named.get("dst", named.get("src"))
        _announce(kind, group, whole, inputs[0], source=source, peer=peer, tag=named.get("tag", 0))


def collective_for(overload: OpOverload) -> Callable[..., object] | None:
    """The function that carries the overload out, if it is a collective."""
    if overload.namespace == "c10d":
        return partial(_in_place, overload)
    if overload.namespace in torch_private.FUNCTIONAL_COLLECTIVES:
        return _FUNCTIONAL.get(overload.overloadpacket.__name__)
    if overload.namespace == "fsdp":
        return partial(_staging, overload)
    return None


def note_communicator(group_name: str) -> None:
    """NCCL sets up buffers for a process group when that first sends from a GPU."""
    groups = trace_state().communicators
    if group_name not in groups:
        groups.add(group_name)
        count_communicators(current().memory, len(groups))


def note_transfer(tensors: Sequence[Tensor], ranks: int, *, reduces_all: bool = False, overlaps: bool = False) -> None:
    """Record a collective for the step's time. An all-reduce goes around twice: to add up, and to hand out."""
    recorder, sent = current(), [tensor for tensor in tensors if is_on_modelled_gpu(tensor)]
    if sent and ranks > 1 and recorder.tape is not None:
        nbytes = term_of(sum(tensor.numel() * tensor.itemsize for tensor in sent)) * (2 if reduces_all else 1)
        recorder.memory.transfers.append(Transfer(recorder.last_node, nbytes, ranks, overlaps or is_on_side_stream()))


def _size_of(group: Any) -> int:
    ranks: int = (torch_private.process_group_named(group) if isinstance(group, str) else group).size()
    return ranks


def _received(tensor: Tensor, group: Any, sent: Sequence[Tensor] = ()) -> Tensor:
    """Note that other ranks have written to a tensor. `group` is a process group or its name."""
    if has_handle(tensor):
        if current().has_draft:
            current().dispatch(COLLECTIVE, (tensor, list(sent)), None, ADAPTER)
        tensor._handle.value.storage.known = False
    if is_on_modelled_gpu(tensor):
        note_communicator(group if isinstance(group, str) else group.group_name)
    return tensor


def _copy_for_gloo(whole: Tensor) -> None:
    """Allocate the copy of the whole input on which gloo's reduce-scatter works. NCCL's needs none."""
    if not is_on_modelled_gpu(whole):
        whole.clone()


def _in_place(overload: OpOverload, *args: Any, **_: object) -> object:
    """An operator behind `torch.distributed`'s functions. It fills its first argument."""
    boxed = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
    outputs, group = args[0], torch.distributed.ProcessGroup.unbox(boxed)
    _announce_in_place(overload, args, group)
    for tensor in torch_private.tree_leaves(outputs):
        _received(tensor, group, [leaf for leaf in torch_private.tree_leaves(args[1]) if isinstance(leaf, Tensor)])
    # The whole of what is dealt out is the second argument.
    whole = args[1] if "scatter" in overload.name() else outputs
    if "barrier" not in overload.name():
        note_transfer(torch_private.tree_leaves(whole), group.size(), reduces_all="allreduce" in overload.name())
    if "reduce_scatter" in overload.name() and isinstance(args[1], Tensor):
        _copy_for_gloo(args[1])
    returned = len(torch_private.schema_of(overload).returns)
    if returned == 0:
        return None
    work = torch_private.finished_work()
    return (outputs, work) if returned == 2 else work


def _staging(overload: OpOverload, *args: Any, **kwargs: Any) -> object:
    """FSDP2's copies to and from a collective's buffers. They run inside a block, and are none of its activations."""
    recorder = current()
    for tensor in torch_private.tree_leaves((args, kwargs)):
        if has_handle(tensor) and tensor._handle.value.storage not in recorder.memory.labels:
            recorder.label(tensor, TEMPORARIES, "")
    # These operators are written in Python, in terms of ATen's.
    return torch_private.kernels_of(overload)(torch_private.CPU_KEY, *args, **kwargs)


def _all_reduce(input: Tensor, _: str, group: object) -> Tensor:
    _announce("all_reduce", group, [input], input)
    note_transfer([input], _size_of(group), reduces_all=True)
    return _received(input, group)


def _broadcast(input: Tensor, source: int, group: object) -> Tensor:
    _announce("broadcast", group, [input], input, source=source)
    note_transfer([input], _size_of(group))
    return _received(input, group)


def _on_a_copy(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda input, *rest: function(input.clone(memory_format=torch.contiguous_format), *rest)


def _with_rows(input: Tensor, rows: int, group: object) -> Tensor:
    sent = input.contiguous()
    output = sent.new_empty([rows, *sent.shape[1:]])
    current().label(output, TEMPORARIES, "")
    return _received(output, group, [sent])


def _all_gather(input: Tensor, group_size: int, group: object) -> Tensor:
    output = _with_rows(input, (input.shape[0] if input.ndim else 1) * group_size, group)
    _announce("all_gather", group, [output], input)
    note_transfer([output], group_size)
    return output


def _reduce_scatter(input: Tensor, _: str, group_size: int, group: object) -> Tensor:
    output = _with_rows(input, input.shape[0] // group_size, group)
    _announce("reduce_scatter", group, [input], input)
    _copy_for_gloo(input)
    note_transfer([input], group_size)
    return output


def _all_to_all(input: Tensor, output_rows: Sequence[int], _: Sequence[int], group: object) -> Tensor:
    _announce("all_to_all", group, [input], input)
    note_transfer([input], _size_of(group))
    return _with_rows(input, sum(output_rows), group)


def _for_each(function: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    return lambda inputs, *rest: [function(tensor, *rest) for tensor in inputs]


# The collectives that DTensor calls, which return their results.
_FUNCTIONAL: dict[str, Callable[..., object]] = {
    "wait_tensor": lambda tensor: tensor,
    "all_reduce": _on_a_copy(_all_reduce),
    "all_reduce_": _all_reduce,
    "all_reduce_coalesced": _for_each(_on_a_copy(_all_reduce)),
    "all_reduce_coalesced_": _for_each(_all_reduce),
    "broadcast": _on_a_copy(_broadcast),
    "broadcast_": _broadcast,
    "all_gather_into_tensor": _all_gather,
    "all_gather_into_tensor_coalesced": _for_each(_all_gather),
    "reduce_scatter_tensor": _reduce_scatter,
    "reduce_scatter_tensor_coalesced": _for_each(_reduce_scatter),
    "all_to_all_single": _all_to_all,
}
NAMESPACE_HANDLERS.append(collective_for)
