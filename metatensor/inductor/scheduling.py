"""From a region to its schedule, by the steps of `torch.compile` up to the generated Python."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from torch._inductor import compile_fx, config, cpu_vec_isa
from torch._inductor.codecache import CacheBase
from torch._inductor.debug import DebugContext
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import Scheduler
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

from ..runtime.patching import answer_with, replace
from . import cards
from .messages import FREE, Event, Region, Schedule, Tensor
from .recording import Recording
from .replay import ORIGIN, blank, graph_of

# These would run kernels to time them, check real tensors, or give the generated module another form.
_OFF = (
    *("shape_padding", "max_autotune", "max_autotune_gemm", "max_autotune_pointwise", "benchmark_fusion"),
    *("size_asserts", "alignment_asserts", "nan_asserts", "benchmark_harness", "fx_graph_cache", "freezing"),
    *("benchmark_combo_kernel", "graph_partition", "cpp_wrapper", "triton.cudagraphs"),
)


def install() -> None:
    """Patch Inductor for the rest of the process."""
    cards.install()
    # It would ask the C++ compiler. Vector instructions change no buffer.
    answer_with(cpu_vec_isa, "valid_vec_isa_list", [])
    # It would ask the driver and Triton, for the key of a cache.
    answer_with(CacheBase, "get_system", {"hash": ""})
    replace(Scheduler, "enter_context", _note_origin)
    torch._functorch.config.enable_autograd_cache = False


def _note_origin(original: Callable[..., None], scheduler: Scheduler, node: Any) -> None:
    """Have the generated code say which operation a kernel is for: the last of those that it fuses."""
    sources = [source for part in node.get_nodes() if part.node is not None for source in part.node.get_origins()]
    if origins := [source.meta["custom"][ORIGIN] for source in sources if ORIGIN in source.meta.get("custom", ())]:
        V.graph.wrapper_code.writeline(f"set_origin({max(origins)})")


def schedule_of(region: Region) -> Schedule:
    """Compile the region, and run both of its passes on meta tensors."""
    recording, mode = Recording(), FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    vars(cards.PROPERTIES).clear()
    vars(cards.PROPERTIES).update(region.card or {})

    def generate(graph: torch.fx.GraphModule, _: object, **options: Any) -> Any:
        with _disable_current_modes(), DebugContext():
            if region.card is not None:
                cards.move_to_card(graph, mode)
            return recording.function_in(*_generated(graph, mode, options))

    def partition(*args: Any, original: Any = compile_fx.partition_fn, **options: Any) -> Any:
        """Saving a weight for the backward pass costs nothing. Dynamo would have said which inputs are weights."""
        return original(*args, **options | {"static_lifetime_input_indices": list(region.weights)})

    with ExitStack() as stack:
        for module, settings in region.settings.items():
            stack.enter_context(importlib.import_module(module).patch(settings))
        stack.enter_context(config.patch(dict.fromkeys(_OFF, False)))
        stack.enter_context(mock.patch.object(compile_fx, "partition_fn", partition))
        with mode:
            examples = [blank(layout, "cpu") for _, layout in region.inputs]
            examples += [blank(layout, "cpu").requires_grad_() for _, layout in region.gradients]
        compiled: Any = compile_fx.compile_fx(graph_of(region), examples, inner_compile=generate)
        return _run(compiled, region, recording)


def _generated(graph: torch.fx.GraphModule, mode: Any, options: dict[str, Any]) -> tuple[str, dict[str, torch.Tensor]]:
    """The source of the Python module for one pass, and its constants."""
    is_backward, is_inference = options.get("is_backward", False), options.get("is_inference", False)
    examples = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    view_to_reshape(graph)
    with V.set_fake_mode(mode):
        with torch.no_grad():
            compile_fx.fake_tensor_prop(graph, examples)
        compile_fx._recursive_record_original_output_strides(graph)
        compile_fx._recursive_post_grad_passes(graph, is_inference=is_inference)
        with compile_fx.maybe_disable_comprehensive_padding(examples):
            lowering = GraphLowering(
                graph, examples, shape_env=mode.shape_env, is_backward=is_backward, is_inference=is_inference
            )
            with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
                lowering.run(*examples)
                return lowering.codegen()[0].value, lowering.constants


def _run(compiled: Callable[..., Sequence[torch.Tensor]], region: Region, recording: Recording) -> Schedule:
    """Hold no tensor for longer than a caller must, so that each end of a buffer is the compiled code's doing."""
    inputs = [blank(layout, "meta") for _, layout in region.inputs]
    for index in range(len(inputs)):
        recording.describe(inputs[index])
    leaves = [blank(layout, "meta").requires_grad_() for _, layout in region.gradients]
    results = list(compiled(*inputs, *leaves))
    outputs, forward = list(map(recording.describe, results)), recording.take_events()
    if not leaves:
        return Schedule(recording.buffer_bytes, forward, outputs, [], [], [], [])
    tangents: list[Tensor] = []
    loss = _Seed.apply(recording, tangents, *[tensor for tensor in results if tensor.requires_grad])  # type: ignore[no-untyped-call]
    del inputs, results
    gone, known = _freed_in([*forward, *recording.take_events()]), len(recording.buffer_bytes)
    found = torch.autograd.grad(loss, leaves)
    gradients, backward = list(map(recording.describe, found)), recording.take_events()
    used = _freed_in(backward) | {gradient.buffer for gradient in gradients}
    saved = sorted(buffer for buffer in used - gone if buffer < known)
    buffers = [tangent.buffer for tangent in tangents]
    return Schedule(recording.buffer_bytes, forward, outputs, saved, buffers, backward, gradients)


def _freed_in(events: Sequence[Event]) -> set[int]:
    return {event.details for event in events if event.kind == FREE}


class _Seed(torch.autograd.Function):
    """A loss whose backward pass makes the outputs' gradients, and lists them in `tangents`."""

    @staticmethod
    def forward(context: Any, recording: Recording, tangents: list[Tensor], *outputs: torch.Tensor) -> torch.Tensor:
        context.recording, context.tangents = recording, tangents
        context.examples = [torch.empty_like(output) for output in outputs]
        return torch.empty((), device="meta")

    @staticmethod
    def backward(context: Any, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        suggested = torch._prims_common.suggest_memory_format
        made = [torch.empty_like(example, memory_format=suggested(example)) for example in context.examples]
        context.tangents += map(context.recording.describe, made)
        return None, None, *made
