"""Having Inductor schedule for a card that is not there. The patches stay for the rest of the process."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from math import prod
from types import SimpleNamespace
from typing import Any

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import scheduler
from torch._inductor.codegen import common
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.dependencies import MemoryDep
from torch._inductor.fx_passes import fuse_attention
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves, tree_map

from ..runtime.patching import answer_with, instead, replace
from .replay import blank

CARD = torch.device("cuda:0")
# Those of the present region's card, and none for the CPU.
PROPERTIES = SimpleNamespace()
_WITH_DEVICE_GUARD = ("__invert__", "__getitem__", "__setitem__", "contiguous", "copy_")
# A reduction loops over a row of more elements than the first, and finds one of more than the second in no cache again.
_LONGEST_ROW_IN_REGISTERS, _LONGEST_CACHED_ROW = 1 << 10, 1 << 14


def install() -> None:
    """Answer Inductor's questions about the card from `PROPERTIES`, and replace its Triton backend."""
    for owner in torch.cuda, CudaInterface, CudaInterface.Worker:
        for name, answer in ("get_device_properties", PROPERTIES), ("current_device", 0), ("set_device", None):
            setattr(owner, name, staticmethod(lambda *_, answer=answer, **__: answer))
    replace(torch.cuda, "get_device_capability", lambda *_, **__: (PROPERTIES.major, PROPERTIES.minor))
    replace(CudaInterface, "get_compute_capability", lambda *_, **__: 10 * PROPERTIES.major + PROPERTIES.minor)
    answer_with(torch.cuda, "_DeviceGuard", nullcontext())
    replace(torch.cuda, "get_rng_state", lambda *_: torch.get_rng_state())
    replace(torch.cuda, "set_rng_state", lambda *_: None)
    answer_with(scheduler, "has_triton", True)
    replace(torch._C, "_select_conv_backend", _convolution_backend)
    replace(torch._C, "_conv_determine_backend_memory_format", _convolution_format)
    # The meta kernels refuse what the CPU lacks, and lay some results out as it does.
    replace(
        torch._meta_registrations,
        "device_hint",
        lambda original, tensor: "cuda" if vars(PROPERTIES) else original(tensor),
    )
    replace(fuse_attention, "_sfdp_params_check", _may_fuse_attention)
    vars(fuse_attention)["_scaled_dot_product_attention"] = _fused_attention
    for name in _WITH_DEVICE_GUARD:
        replace(FakeTensor, name, _without_driver)
    common.init_backend_registration()
    common.device_codegens["cuda"].scheduling = _Scheduling
    replace(common.get_device_op_overrides("cuda"), "import_get_raw_stream_as", instead(lambda name: ""))


def _without_driver(method: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a method as on the CPU. Its binding would select the card first, which a build without CUDA cannot."""
    tensors = [
        leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, FakeTensor) and leaf.fake_device == CARD
    ]
    for tensor in tensors:
        tensor.fake_device = torch.device("cpu")
    result = None
    try:
        result = method(*args, **kwargs)
        return result
    finally:
        for tensor in [*tensors, result] if tensors and isinstance(result, FakeTensor) else tensors:
            tensor.fake_device = CARD


def _convolution_backend(original: Any, *args: Any, **kwargs: Any) -> Any:
    image = args[0] if args else kwargs["input"]
    return None if image.device == CARD else original(*args, **kwargs)


def _convolution_format(original: Any, image: torch.Tensor, weight: torch.Tensor, backend: object) -> Any:
    return convolution_format(image, weight) if backend is None else original(image, weight, backend)


def convolution_format(*operands: torch.Tensor) -> torch.memory_format:
    """The results of cuDNN and oneDNN are channels-last if an operand is."""
    formats = set(map(torch._prims_common.suggest_memory_format, operands))
    return next(iter(formats - {torch.contiguous_format}), torch.contiguous_format)


def _may_fuse_attention(original: Any, match: Any) -> bool:
    """Inductor finds attention that is written out. On a card it fuses that in float32 only with TF32."""
    is_exact = match.kwargs["query"].meta["val"].dtype == torch.float32 and not getattr(PROPERTIES, "allows_tf32", True)
    return not is_exact and original(match)


def _fused_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """What takes its place. The graph is still the CPU's then, whose kernel is another, and takes no dropout."""
    if not vars(PROPERTIES):
        return torch.ops.aten.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, **options
        )
    if attn_mask is not None:
        bias = torch.where(attn_mask, 0.0, -torch.inf) if attn_mask.dtype == torch.bool else attn_mask
        attn_mask = bias.to(query.dtype).expand(*query.shape[:-1], key.shape[-2])
    kernel = torch.ops.aten._scaled_dot_product_efficient_attention
    return kernel(query, key, value, attn_mask, query.requires_grad, dropout_p, is_causal, **options)[0]


def move_to_card(graph: torch.fx.GraphModule, mode: Any) -> None:
    """Autograd needs a driver for CUDA tensors, even fake ones. So graphs are traced for the CPU, and moved here."""

    def moved(item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return CARD if isinstance(item, torch.device) else item
        layout = item.shape, item.stride(), item.storage_offset(), str(item.dtype).removeprefix("torch."), None
        fake = FakeTensor(mode, blank(layout, "meta"), torch.device("cpu"))
        fake.fake_device = CARD
        return fake

    for node in graph.graph.nodes:
        node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), moved)
        if "val" in node.meta:
            node.meta["val"] = tree_map(moved, node.meta["val"])
    graph.recompile()


def _kept_between_loops(parts: Sequence[Any]) -> Iterator[str]:
    """The buffers that a kernel stores in one loop over its rows, for a loop that must wait for a reduction."""
    loops = [part for part in parts if part.is_reduction() and part.group[1][1] > _LONGEST_ROW_IN_REGISTERS]
    for reduction in loops:
        later = [part for part in parts if reduction.get_name() in part.ancestors]
        read = {access.name for part in later for access in part.read_writes.reads}
        for part in parts:
            if part not in later and not part.is_reduction() and prod(part.group[1]) == prod(reduction.group[1]):
                yield from read.intersection(part.get_buffer_names())


class _Scheduling(TritonScheduling):
    """Fuses as Triton's backend does. In place of a kernel, it writes a call that says which bytes that would move."""

    scheduler: Any

    def codegen_node(self, node: Any) -> None:
        parts = [part for part in node.get_nodes() if part.get_name() not in self.scheduler.removed_ops]
        kernel: Any = common.Kernel(increase_kernel_count=False)
        kernel.mutations = set()
        kernel.must_keep_buffers.update(_kept_between_loops(parts))
        with V.set_kernel_handler(kernel):
            for part in parts:
                part.decide_inplace_update()
                for name in part.get_buffer_names():
                    kernel.store_buffer_names.add(name)
                    kernel.args.output(name)
            kernel.remove_kernel_local_buffers()
            for part in parts:
                part.mark_run()
        V.graph.removed_buffers |= kernel.removed_buffers
        V.graph.inplaced_to_remove |= kernel.inplaced_to_remove
        moved = [(kernel.args.inplace_buffers.get(name), name, nbytes) for name, nbytes in self._traffic(parts, kernel)]
        operands = [f"({place.other_names[-1] if place else name}, {nbytes})" for place, name, nbytes in moved]
        V.graph.wrapper_code.writeline(f"fused_kernel({', '.join(operands)})")
        self.scheduler.free_buffers()

    codegen_combo_kernel = codegen_mix_order_reduction = codegen_nested_reduction = codegen_node

    def _traffic(self, parts: Sequence[Any], kernel: Any) -> list[tuple[str, int]]:
        """The bytes that the parts of a kernel read from each buffer, and then those that they write to each."""
        made = {name for part in parts for name in part.get_buffer_names()}
        has_long_rows = any(part.is_reduction() and part.group[1][1] > _LONGEST_CACHED_ROW for part in parts)
        passes = 2 if has_long_rows and not all(part.is_reduction() for part in parts) else 1
        reads: dict[str, dict[object, int]] = defaultdict(dict)
        writes: dict[str, dict[object, int]] = defaultdict(dict)
        for part in parts:
            for found, accesses in (reads, part.read_writes.reads), (writes, part.read_writes.writes):
                for access in accesses:
                    if isinstance(access, MemoryDep) and (found is writes or access.name not in made):
                        name = self.scheduler.mutation_real_name.get(access.name, access.name)
                        found[name][access, part.is_reduction()] = int(prod(access.size))
        gone = V.graph.removed_buffers | kernel.inplaced_to_remove
        return [
            (name, min(sum(counts.values()), most * int(V.graph.get_numel(name))) * V.graph.get_dtype(name).itemsize)
            for found, most in ((reads, passes), (writes, 1))
            for name, counts in found.items()
            if name not in gone
        ]
