"""`flex_attention`, written with ordinary operators, so that any executor can run the model's own modifications.

Called eagerly, it holds the whole matrix of scores. Under `torch.compile` it is one kernel that holds none, so there
the same steps are marked as fused. In a region that Inductor schedules, one operator stands for that kernel.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import compress
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ... import torch_private
from ...core.checks import require
from ...core.strides import like
from ...hardware.fusion import FLEX_ATTENTION, FLEX_ATTENTION_BACKWARD
from ...runtime.locations import module_of
from ...runtime.patching import Patch
from ...tracing.dispatch import current
from ..compiled.boundaries import is_capturing
from ..engine.conversion import traced_layout
from ..engine.fake_tensor import ADAPTER
from ..engine.symbols import term_of
from ..engine.trace_state import trace_state
from ..module_copies import CompiledCall
from .captures import Captures

LIBRARY = "torch.nn.attention.flex_attention"
_SAMPLED_ROWS = 64
Modification = Callable[..., Tensor]
# From the queries, keys and values to the result, and each row's log-sum-exp and largest score to base 2.
Attend = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


def patches() -> list[Patch]:
    """List the patches for a module that PyTorch imports only on demand."""
    return [Patch(sys.modules[LIBRARY], name, _warn) for name in torch_private.FLEX_WARNINGS]


def _warn(original: Callable[..., None], warning_id: str, *args: Any, **kwargs: Any) -> None:
    """Drop the advice to compile, since a trace runs compiled code eagerly. The assumptions tell instead."""
    if warning_id != "flex_attention_performance":
        original(warning_id, *args, **kwargs)


def _is_compiled() -> bool:
    """Whether the model has asked for `torch.compile` around this call. `flex_attention` itself always does."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and (caller := frame.f_back) is not None:
        is_wrapper = torch_private.is_compile_wrapper(frame) or frame.f_code is CompiledCall.__call__.__code__
        if is_wrapper and module_of(caller) != LIBRARY:
            return True
        frame = caller
    return False


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Modification,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: object,
    score_mod_other_buffers: Sequence[Any] = (),
    mask_mod_other_buffers: Sequence[Any] = (),
) -> tuple[Tensor, ...]:
    """Run the operator behind the public function, which has checked the arguments."""
    device = query.device.type
    if torch_private.RELEASE >= (2, 11) and device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        query, key, value = (part if part.dtype == torch.float64 else part.to(dtype) for part in (query, key, value))
        rest = score_mod, block_mask, scale, kernel_options, score_mod_other_buffers, mask_mod_other_buffers
        with torch.autocast(device, enabled=False):
            return flex_attention(query, key, value, *rest)
    batch, own_batch = term_of(query.shape[0]), term_of(key.shape[0])
    require((own_batch == batch) | (own_batch == 1), "a batch of {} keys does not go with {} queries", own_batch, batch)

    def modified(*args: Tensor) -> Tensor:
        return score_mod(*args, *score_mod_other_buffers)

    def kept(*args: Tensor) -> Any:
        return block_mask[-1](*args, *mask_mod_other_buffers)

    if is_capturing():
        return _as_one_kernel(query, key, value, modified, kept, block_mask)
    attend = partial(_attend, score_mod=modified, mask_mod=kept, scale=scale)
    is_fused = _is_compiled()
    if is_fused:
        current().memory.assume(
            "flex_attention is one compiled kernel that holds no scores. Its FLOPs and time are upper bounds: "
            "those of the unfused steps in float32, with no block skipped."
        )
    else:
        current().memory.assume("flex_attention is not under torch.compile here, so it holds every score.")
    captures = Captures(lambda tensor: tensor.detach() if tensor.requires_grad else tensor)
    with _fused(is_fused), torch.no_grad(), captures:
        results = attend(query, key, value)
    trainable = captures.originals
    if trainable and torch.is_grad_enabled():
        results = _Recomputed.apply(attend, is_fused, [query, key, value], list(results), *trainable)  # type: ignore[no-untyped-call]
    # Early releases do not return each row's largest score.
    return results if torch_private.RELEASE >= (2, 9) else results[:2]


def _as_one_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Modification,
    mask_mod: Modification,
    block_mask: Sequence[Any],
) -> tuple[Tensor, ...]:
    """The kernel also reads the block mask, and the tensors that the modifications close over."""
    captures = Captures(Tensor.detach)
    with torch.no_grad(), captures, _IndexingByPositions():
        positions = [torch.arange(1, device=query.device) for _ in range(4)]
        _at_every_position(mask_mod, has_score=False)(*positions)
        _at_every_position(score_mod, has_score=True)(torch.zeros(1, 1, 1, 1, device=query.device), *positions)
    tables = [item for item in block_mask if isinstance(item, Tensor)]
    share = _share_of_blocks(query, key, mask_mod, block_mask)
    if share is None:
        current().memory.assume("Data decides the blocks of flex_attention, so its time is that with none skipped.")
    results: tuple[Tensor, ...] = _Kernel.apply(
        1.0 if share is None else share, query, key, value, *tables, *captures.originals
    )  # type: ignore[no-untyped-call]
    return results


def _share_of_blocks(query: Tensor, key: Tensor, mask_mod: Modification, block_mask: Sequence[Any]) -> float | None:
    """How many of the blocks of scores the kernel computes: by the mask's own counts, or else by a sample of rows."""
    _, _, partial_counts, _, full_counts, *_, _, block_size, _ = block_mask
    blocks = -(-key.shape[2] // block_size)
    counts = [_mean_of(tensor) for tensor in (partial_counts, full_counts) if tensor is not None]
    if any(count is not None for count in counts):
        return min(sum(filter(None, counts)) / blocks, 1.0)
    first, step = torch.arange(1, device=query.device), max(query.shape[2] // _SAMPLED_ROWS, 1)
    rows = torch.arange(step // 2, query.shape[2], step, device=query.device)
    with torch.no_grad(), _IndexingByPositions():
        columns = torch.arange(blocks, device=query.device) * block_size
        share = _mean_of(_at_every_position(mask_mod, has_score=False)(first, first, rows, columns))
    # A row's first or last block is met only in part.
    return None if share is None else min(share + 0.5 / blocks, 1.0)


def _mean_of(tensor: Tensor) -> float | None:
    """Kept for the trace, since all layers ask about one mask and computing it may take a second."""
    value, means = current().own(ADAPTER.lift(tensor)._handle).value, trace_state().mask_means
    key = value.storage, value.layout
    if key not in means:
        array = current().likely_array(value)
        means[key] = None if array is None else float(array.mean())
    return means[key]


class _Kernel(torch.autograd.Function):
    """The two kernels that Inductor generates, by their operands and FLOPs."""

    @staticmethod
    def forward(context: Any, share: float, *operands: Tensor) -> tuple[Tensor, ...]:
        result, log_sum, largest = current().dispatch(
            FLEX_ATTENTION, (*operands[:3], operands[3:], share), None, ADAPTER
        )
        context.share = share
        context.save_for_backward(result, log_sum, *operands)
        context.mark_non_differentiable(largest)
        return result, log_sum, largest

    @staticmethod
    def backward(context: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        result, log_sum, query, key, value, *others = context.saved_tensors
        is_trained = context.needs_input_grad[4:]
        # One kernel before it adds up each row of the result times its gradient.
        read = [log_sum, gradient, (result.float() * gradient).sum(-1), *others]
        operands = query, key, value, read, context.share, list(compress(others, is_trained))
        found = iter(current().dispatch(FLEX_ATTENTION_BACKWARD, operands, None, ADAPTER))
        return None, *[next(found) if is_needed else None for is_needed in (True, True, True, *is_trained)]


def _fused(is_fused: bool) -> AbstractContextManager[None]:
    return current().fused() if is_fused else nullcontext()


def _attend(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Modification, mask_mod: Modification, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute attention. The local variables hold what eager's do, for as long."""
    group, dtype = query.shape[1] // key.shape[1], torch.promote_types(query.dtype, torch.float32)
    key, value = (tensor.repeat_interleave(group, 1).expand(query.shape[0], -1, -1, -1) for tensor in (key, value))
    scores = query.to(dtype) @ key.to(dtype).mT * scale
    positions = [torch.arange(size, device=query.device) for size in scores.shape]
    with _IndexingByPositions():
        kept = _at_every_position(mask_mod, has_score=False)(*positions)
        modified = torch.where(kept, _at_every_position(score_mod, has_score=True)(scores, *positions), -math.inf)
    del kept
    log_sum, largest = modified.logsumexp(-1) / math.log(2), modified.amax(-1) / math.log(2)
    weights = torch_private.safe_softmax(modified, -1)
    del modified
    return _laid_out_as(query, weights.to(query.dtype) @ value.to(query.dtype)), log_sum, largest


def _at_every_position(function: Modification, has_score: bool) -> Modification:
    """Map a function of one batch, head, query and key over a vector of each."""
    for axis in reversed(range(4)):
        mapped = [0 if position == axis else None for position in range(4)]
        function = torch.vmap(function, in_dims=(0, *mapped) if has_score else tuple(mapped))
    return function


def _laid_out_as(query: Tensor, result: Tensor) -> Tensor:
    """Copy the result, with its first three axes in the order that the queries have them in memory."""
    order = like(traced_layout(query)).strides[:-1]
    at_witness = getattr(current().decider, "evaluate", int)
    outer_first = sorted(range(3), key=lambda axis: -at_witness(order[axis]))
    copy = result.permute(*outer_first, 3).clone(memory_format=torch.contiguous_format)
    return copy.permute(*map(outer_first.index, range(3)), 3)


class _IndexingByPositions(TorchFunctionMode):
    """In `bias[head]`, PyTorch would take an index with no axes for a number, which `vmap` does not have."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__:
            tensor, parts = args[0], torch_private.tree_leaves(args[1])
            if all(isinstance(part, Tensor | int) for part in parts):
                return torch.ops.aten.index(tensor, [torch.as_tensor(part, device=tensor.device) for part in parts])
        return function(*args, **(kwargs or {}))


class _Recomputed(torch.autograd.Function):
    """Gives results that exist a gradient. Like eager's, it keeps no scores and computes them again."""

    @staticmethod
    def forward(
        context: Any, attend: Attend, is_fused: bool, operands: list[Tensor], results: list[Tensor], *trainable: Tensor
    ) -> tuple[Tensor, ...]:
        # The originals are known by their identity, which a saved tensor may lose.
        context.call = attend, is_fused, operands, trainable
        result, log_sum, largest = (tensor.detach() for tensor in results)
        context.save_for_backward(result, log_sum, largest)
        context.mark_non_differentiable(largest)
        context.set_materialize_grads(False)
        return result, log_sum, largest

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        attend, is_fused, operands, trainable = context.call
        if not torch_private.backward_keeps_graph():
            del context.call
        if not is_fused:
            current().memory.assume("The backward pass of flex_attention is sized as autograd's of the same steps.")
        with _fused(is_fused):
            found = _gradients(attend, operands, trainable, gradients)
        return None, None, None, None, *found


def _gradients(
    attend: Attend, operands: Sequence[Tensor], trainable: Sequence[Tensor], gradients: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    leaves = {id(tensor): tensor.detach().requires_grad_() for tensor in trainable}
    with torch.enable_grad(), Captures(lambda tensor: leaves.get(id(tensor), tensor)):
        results = attend(*operands)
    used = [(tensor, grad) for tensor, grad in zip(results, gradients) if grad is not None and tensor.requires_grad]
    outputs, given = zip(*used)
    return torch.autograd.grad(outputs, list(leaves.values()), given, allow_unused=True)
