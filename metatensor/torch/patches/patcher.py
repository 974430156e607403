"""The global changes to PyTorch that are in force while fake tensors are made.

Most replace Python functions that would ask for a real GPU or a real number. In a thread that is not tracing, they act
as ever.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ... import torch_private
from ...runtime.missing_packages import standing_in
from ...runtime.patching import Patch, Patcher, Setup, interceptor, is_interceptor, replacements_by_id, unpatched
from ...tracing.dispatch import current
from ..compiled import checkpoints, dynamo
from ..composites import packing
from ..cuda import attention as cuda_attention
from ..cuda import card_memory, runtime, streams
from ..distributed import dtensors
from ..engine.dispatch_rules import skip_rule_search
from ..engine.fake_tensor import FakeTensor
from ..engine.overrides import register_composites
from ..engine.trace_state import end_step, trace_state
from ..hf import caches, experts, flash_attention, liger
from ..kernels import stand_ins
from ..sparse import construction as sparse_construction
from ..torchscript import interpreter
from ..torchscript import modules as script_modules
from . import (
    einx_functions,
    encoder,
    factories,
    flex_attention,
    higher_order,
    jagged,
    new_parameters,
    random_state,
    shims,
    shortcuts,
    single_parts,
    size_arguments,
    symbolic_numbers,
    torchvision_operators,
    triton_kernels,
)


def _clear_autocast_cache(original: Callable[[], None]) -> None:
    trace_state().autocast_cache.clear()
    original()


def _compile(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `torch.compile`. This call may be what imports Dynamo, as `torch.cond`'s is."""
    PATCHER.add_setup(_run_compiled_code_eagerly)
    return original(*args, **kwargs)


def _run_compiled_code_eagerly(undo: ExitStack) -> None:
    """Keep Dynamo from compiling. Under a dispatch mode, it would give up on a function for good."""
    undo.enter_context(torch.compiler.set_stance("force_eager"))
    PATCHER.add(dynamo.boundary_patches())


def _prepare_for_regions(undo: ExitStack) -> None:
    dynamo.act_as_dynamo(undo, PATCHER.add)
    PATCHER.add(checkpoints.patches())


dynamo.BEFORE_REGIONS.append(lambda: PATCHER.add_setup(_prepare_for_regions))


def _names_for_script(original: Callable[..., Any], function: Any) -> Any:
    """Give TorchScript the globals of the function that a patch covers, since it compiles that one's source."""
    while is_interceptor(function):
        function = function.__wrapped__
    return original(function)


def _new_mesh(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Make a device mesh, and patch DTensor, whose use comes next."""
    PATCHER.add_setup(_set_up_dtensors)
    dtensors.with_real_ranks(original, *args, **kwargs)


def _set_up_dtensors(undo: ExitStack) -> None:
    PATCHER.add(dtensors.patches())


def _interpreting(original: Any) -> Callable[..., Any]:
    """Run TorchScript in our interpreter. A compiled class wraps its method in an object that has no hash."""
    return _while_faking(interpreter.call_compiled, getattr(original, "__func__", original))


_PATCHES = [
    Patch(torch, "compile", _compile),
    Patch(torch, "clear_autocast_cache", _clear_autocast_cache),
    # A build with cuDNN would move a recurrent layer's weights into one buffer of the same size.
    Patch(torch.nn.RNNBase, "flatten_parameters", lambda original, module: None),
    Patch(*torch_private.SCRIPT_NAMES, _names_for_script),
    Patch(DeviceMesh, "__init__", _new_mesh),
    *[Patch.made_by(*location, _interpreting) for location in torch_private.SCRIPT_CALLS],
    *runtime.PATCHES,
    *card_memory.PATCHES,
    *streams.PATCHES,
    *cuda_attention.PATCHES,
    *random_state.PATCHES,
    *encoder.PATCHES,
    *factories.PATCHES,
    *higher_order.PATCHES,
    *jagged.PATCHES,
    *new_parameters.PATCHES,
    *packing.PATCHES,
    *script_modules.PATCHES,
    *shortcuts.PATCHES,
    *single_parts.PATCHES,
    *size_arguments.PATCHES,
    *sparse_construction.PATCHES,
    *symbolic_numbers.PATCHES,
]
# Earlier releases of PyTorch lack some of these functions.
_PATCHES = [patch for patch in _PATCHES if patch.is_factory or hasattr(patch.owner, patch.name)]
_FUNCTION_PATCHES = [patch for patch in _PATCHES if not patch.is_factory]


def _is_faking() -> bool:
    return current().decider.records


@cache
def _while_faking(function: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Make the function that takes the original's place. It is the same object in every trace."""
    replacement = interceptor(function, original, _is_faking)
    if (builtin := torch_private.find_script_builtin(original)) is not None:
        # A library that is imported meanwhile may compile a function that calls it.
        torch_private.register_script_builtin(replacement, builtin)
    return replacement


def replacement_for(function: object) -> object | None:
    """Return the replacement for a function of PyTorch's that a model holds, as after `self.pool = F.avg_pool2d`."""
    return _REPLACEMENTS_BY_ID.get(id(function))


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    observer = trace_state().observer
    if observer is not None:
        observer.on_optimizer_step(optimizer)


def _correct_dynamo() -> None:
    """Add the originals to Dynamo's tables of functions, which hold ours if it was imported during a trace."""
    for table in torch_private.dynamo_function_tables():
        for patch in _FUNCTION_PATCHES:
            if (ours := getattr(patch.owner, patch.name)) in table:
                table.setdefault(unpatched(patch.owner, patch.name), table[ours])


def _adding(patches: Callable[[], list[Patch]]) -> Setup:
    return lambda undo: PATCHER.add(patches())


# What a trace needs of other libraries, by the module that it waits for.
LIBRARY_SETUPS = [
    (adapter.LIBRARY, _adding(adapter.patches))
    for adapter in (caches, einx_functions, experts, flash_attention, flex_attention, liger, triton_kernels)
]
LIBRARY_SETUPS += [
    (torchvision_operators.LIBRARY, setup)
    for setup in (torchvision_operators.set_up, _adding(torchvision_operators.patches))
]


def libraries_to_patch() -> list[str]:
    """List the modules of `LIBRARY_SETUPS` that have been imported."""
    return [library for library, _ in LIBRARY_SETUPS if library in sys.modules]


def _set_up(undo: ExitStack) -> None:
    register_composites(undo, always=True)
    skip_rule_search(undo)
    undo.callback(_correct_dynamo)
    undo.enter_context(standing_in(lambda: stand_ins, lambda sentence: current().memory.assume(sentence)))
    if torch_private.is_dynamo_loaded():
        PATCHER.add_setup(_run_compiled_code_eagerly)
    if "torch.distributed.tensor" in sys.modules:
        # There may be a mesh from before the trace.
        PATCHER.add_setup(_set_up_dtensors)
    for library, setup in LIBRARY_SETUPS:
        if library in sys.modules:
            PATCHER.add_setup(setup)
    undo.callback(register_optimizer_step_pre_hook(_before_step).remove)
    undo.callback(register_optimizer_step_post_hook(lambda optimizer, *_: end_step(optimizer)).remove)


def _set_up_symbolic(undo: ExitStack) -> None:
    register_composites(undo, always=False)
    PATCHER.add(shims.PATCHES)


PATCHER: Patcher = Patcher(_PATCHES, _set_up, _while_faking)


def override_symbolic() -> None:
    """Add the composites for symbolic sizes. They wait for this, since they would cost a static trace a tenth more."""
    PATCHER.add_setup(_set_up_symbolic)


# These changes stay. Optimizers and gradient clipping take their list operators only for the types in these lists.
for _types in torch_private.FOREACH_TYPE_LISTS:
    _types.append(FakeTensor)
# PyTorch lists its functions on first use, and must not find ours in their place then.
torch_private.device_factories()
_REPLACEMENTS_BY_ID = replacements_by_id(_FUNCTION_PATCHES, _while_faking)
