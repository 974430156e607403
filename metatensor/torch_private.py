"""Every private name of PyTorch's that this package uses, each under a plain name.

Any release of PyTorch may move one of these, so no other module spells them. This one imports even if some have moved:
`require_names` then says which, and `tests/test_torch_private.py` fails one case for each. Functions that are called
for every operator are bound here once, and are not wrapped.

ATen's operators are not listed where a table or a rule names them by a string. The conformance tests cover those.
"""

from __future__ import annotations

import dataclasses
import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from enum import Enum
from functools import singledispatch
from operator import attrgetter, methodcaller
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch

# The major and minor version. A name that only some releases have is listed only for those.
RELEASE = tuple(int(number) for number in torch.__version__.split(".")[:2])

# ---- Finding names, and reporting those that have moved


class MovedNameError(ImportError):
    """The installed PyTorch lacks a private name that this package needs."""

    def __init__(self, *paths: str) -> None:
        super().__init__(
            f"metatensor needs {', '.join(paths)}, which PyTorch {torch.__version__} does not have; "
            "install a version of PyTorch that this version of metatensor supports"
        )


class PrivateName(NamedTuple):
    """How to tell whether the installed PyTorch still has a name."""

    exists: Callable[[], bool]
    # No trace works without it. The others serve one feature, or are costly to look for.
    is_essential: bool


# By dotted path. For an attribute of instances, the path goes through their class.
NAMES: dict[str, PrivateName] = {}


def require_names() -> None:
    """Raise `MovedNameError` with all essential names that have moved, if there are any."""
    moved = [path for path, name in NAMES.items() if name.is_essential and not name.exists()]
    if moved:
        raise MovedNameError(*moved)


class _Moved:
    """Takes the place of a name that has moved, and says so when it is used."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise MovedNameError(self.path)


def _resolve(path: str) -> Any:
    """The object at a dotted path. Modules along the way are imported where they have to be."""
    found, (prefix, *parts) = torch, path.split(".")
    for part in parts:
        prefix = f"{prefix}.{part}"
        try:
            found = getattr(found, part)
        except AttributeError:
            try:
                found = importlib.import_module(prefix)
            except ImportError:
                return _Moved(path)
    return found


def _declare(path: str, exists: Callable[[], bool] | None = None, *, is_essential: bool = False) -> str:
    """List a name without looking for it, and return its last part."""
    NAMES[path] = PrivateName(exists or (lambda: not isinstance(_resolve(path), _Moved)), is_essential)
    return path.rpartition(".")[2]


def _find(path: str, *, is_essential: bool = True) -> Any:
    """List a name and look it up now."""
    _declare(path, is_essential=is_essential)
    return _resolve(path)


def _lazy(path: str) -> Callable[..., Any]:
    """A function or class that is looked up when it is called, because its module is slow to import."""
    _declare(path)
    return lambda *args, **kwargs: _resolve(path)(*args, **kwargs)


def _attribute(path: str, example: Callable[[], object], *, is_essential: bool = True) -> str:
    """The name of an attribute that instances such as `example()` have, though their class may not."""
    name = path.rpartition(".")[2]
    return _declare(path, lambda: hasattr(example(), name), is_essential=is_essential)


class Location(NamedTuple):
    """Where a function is looked up by those who call it, and so where it can be replaced."""

    owner: object
    name: str


def _location(path: str) -> Location:
    return Location(_resolve(path.rpartition(".")[0]), _declare(path, is_essential=True))


# ---- Operators and the dispatcher

if TYPE_CHECKING:
    from torch._C import FunctionSchema
    from torch._ops import HigherOrderOperator as HigherOrderOperator
    from torch._ops import OpOverload as OpOverload
    from torch._ops import OpOverloadPacket as OpOverloadPacket
else:
    # An operator that takes functions, such as `cond`; one overload, such as `add.Tensor`; and all those of one name.
    HigherOrderOperator = _find("torch._ops.HigherOrderOperator")
    OpOverload = _find("torch._ops.OpOverload")
    OpOverloadPacket = _find("torch._ops.OpOverloadPacket")


def _an_overload() -> object:
    return torch.ops.aten.add.Tensor


def _a_library() -> torch.library.Library:
    return torch.library.Library("aten", "IMPL")


# An overload's declared arguments and results.
schema_of: Callable[[OpOverload], FunctionSchema] = attrgetter(
    _attribute("torch._ops.OpOverload._schema", _an_overload)
)
# `kernels_of(overload)(key, *args)` calls the kernel for one dispatch key, whatever the arguments would select.
kernels_of: Callable[[OpOverload], Callable[..., Any]] = attrgetter(
    _attribute("torch._ops.OpOverload._op_dk", _an_overload)
)
# Whether the overload of this qualified name has a kernel of its own for a key.
has_kernel: Callable[[str, Enum], bool] = _find("torch._C._dispatch_has_kernel_for_dispatch_key")
# Whether an overload of this qualified name goes through the dispatcher, as TorchScript's own operators do not.
is_dispatched: Callable[[str], bool] = _find("torch._C._dispatch_has_kernel")
# How an exported program names the square root of a size.
EXPORTED_SQUARE_ROOT = "torch._sym_sqrt"
# The key of operators that are written in terms of others, and are taken apart before autograd.
COMPOSITE_KEY: Enum = _find("torch._C.DispatchKey.CompositeImplicitAutograd")
# The keys of an operator's derivative, of its CPU kernel, and of its kernel without data.
AUTOGRAD_KEY: Enum = _find("torch._C.DispatchKey.Autograd")
CPU_KEY: Enum = _find("torch._C.DispatchKey.CPU")
META_KEY: Enum = _find("torch._C.DispatchKey.Meta")
# Adds a key to this thread's calls, or takes it out.
set_key_included: Callable[[Enum, bool], None] = _find("torch._C._dispatch_tls_set_dispatch_key_included")
# Blocks that put this thread's keys back, that skip autograd and its version counters, and that skip Python's dispatch.
keys_preserved: Callable[[], AbstractContextManager[None]] = _find("torch._C._PreserveDispatchKeyGuard")
below_autograd: Callable[[], AbstractContextManager[None]] = _find("torch._C._AutoDispatchBelowADInplaceOrView")
no_python_dispatch: Callable[[], AbstractContextManager[None]] = _find("torch._C._DisableTorchDispatch")
# Not negative while a backward pass runs.
backward_task_id: Callable[[], int] = _find("torch._C._current_graph_task_id")
# Autograd numbers its nodes as it makes them: the next number, the node that is running, and a node's number.
next_sequence_number: Callable[[], int] = _find("torch._C._autograd._get_sequence_nr")
running_autograd_node: Callable[[], Any] = _find("torch._C._current_autograd_node")
sequence_number_of: Callable[[Any], int] = methodcaller("_sequence_nr")
# Whether the running backward pass keeps its saved tensors, as with `retain_graph=True`.
backward_keeps_graph: Callable[[], bool] = _find("torch._C._autograd._get_current_graph_task_keep_graph")
# Removes a library's kernels now, and not when it is collected.
destroy_library: Callable[[torch.library.Library], None] = _find("torch.library.Library._destroy")
_LIBRARY_HANDLE = _attribute("torch.library.Library.m", _a_library, is_essential=False)


def register_kernel(library: torch.library.Library, name: str, key: str, kernel: Callable[..., Any]) -> None:
    """As `library.impl`, without its costly checks and its refusal to cover another kernel written in Python."""
    if not hasattr(library, _LIBRARY_HANDLE):
        raise MovedNameError(f"torch.library.Library.{_LIBRARY_HANDLE}")
    takes_key_set = False
    getattr(library, _LIBRARY_HANDLE).impl(name, key, kernel, takes_key_set)


# ATen's operators that we call ourselves: CUDA's fused kernels, and what `Tensor.pin_memory` dispatches to.
flash_attention: OpOverloadPacket = _find("torch.ops.aten._scaled_dot_product_flash_attention")
efficient_attention: OpOverloadPacket = _find("torch.ops.aten._scaled_dot_product_efficient_attention")
cudnn_attention: OpOverloadPacket = _find("torch.ops.aten._scaled_dot_product_cudnn_attention")
softmax_kernel: OpOverloadPacket = _find("torch.ops.aten._softmax")
log_softmax_kernel: OpOverloadPacket = _find("torch.ops.aten._log_softmax")
safe_softmax: OpOverloadPacket = _find("torch.ops.aten._safe_softmax")
pin_memory: OpOverloadPacket = _find("torch.ops.aten._pin_memory")
if RELEASE >= (2, 9):
    fused_rms_norm: OpOverload = _find("torch.ops.aten._fused_rms_norm.default")

# PyTorch's own `matmul` in Python, which unlike the C++ of early releases takes symbolic sizes.
python_matmul: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = _lazy("torch._decomp.decompositions.matmul")

# ---- Custom operators

# A block in which `torch.library.get_ctx()` returns what the given function does.
fake_context: Callable[[Callable[[], object]], AbstractContextManager[None]] = _lazy(
    "torch._library.fake_impl.set_ctx_getter"
)
_find_registration = _lazy("torch._library.simple_registry.singleton.find")
_find_definition = _lazy("torch._library.custom_ops.OPDEFS.get")
_a_holder = _lazy("torch._library.fake_impl.FakeImplHolder")
_attribute("torch._library.fake_impl.FakeImplHolder.kernel", lambda: _a_holder("any::name"), is_essential=False)


def registered_fake(overload: OpOverload) -> Callable[..., Any] | None:
    """The function that was given to `register_fake` for a custom operator."""
    fake: Callable[..., Any] | None = _find_registration(overload.name()).fake_impl.kernel
    return fake


def python_body(overload: OpOverload) -> Callable[..., Any] | None:
    """The function that `torch.library.custom_op` has made an operator of, if it has."""
    return getattr(_find_definition(overload.name()), "_init_fn", None)


# ---- Dispatch modes

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as _Mode
else:
    _Mode = _find("torch.utils._python_dispatch.TorchDispatchMode")
    if isinstance(_Mode, _Moved):
        _Mode = object

# The stack of ordinary modes. Popping takes None.
push_mode: Callable[[_Mode], None] = _find("torch._C._push_on_torch_dispatch_stack")
pop_mode: Callable[[None], object] = _find("torch._C._pop_torch_dispatch_stack")
# How many there are, with those in slots.
dispatch_mode_count: Callable[[], int] = _find("torch._C._len_torch_dispatch_stack")
has_function_mode: Callable[[], bool] = _find("torch._C._is_torch_function_mode_enabled")
# The tensor of which it is a view, or None.
view_base: Callable[[torch.Tensor], torch.Tensor | None] = _find("torch.Tensor._base").__get__
# Whether `vmap` or another transform of `torch.func` is running.
has_function_transform: Callable[[], bool] = _find("torch._C._are_functorch_transforms_active")
# Beside the stack lie slots for PyTorch's own modes. This one is for its `FakeTensorMode`.
FAKE_SLOT: Enum = _find("torch._C._TorchDispatchModeKey.FAKE")
mode_in_slot: Callable[[Enum], _Mode | None] = _find("torch._C._get_dispatch_mode")
fill_slot: Callable[[_Mode], None] = _find("torch._C._set_dispatch_mode")
empty_slot: Callable[[Enum], _Mode | None] = _find("torch._C._unset_dispatch_mode")
# What C++ calls with each operator and a mode's or a subclass's class, for a rule that takes the handler's place.
find_dispatch_rule: object = _find("torch._library.simple_registry.find_torch_dispatch_rule", is_essential=False)
# A block without any mode.
no_modes: Callable[[], AbstractContextManager[object]] = _lazy("torch.utils._python_dispatch._disable_current_modes")
# Whether `torch.tensor(..., device=)` builds its data on the CPU, and then moves it by an operator that a mode sees.
lifts_on_cpu: Callable[[], bool] = _find("torch._C._only_lift_cpu_tensors")
set_lifts_on_cpu: Callable[[bool], None] = _find("torch._C._set_only_lift_cpu_tensors")
_a_fake_mode = _lazy("torch._subclasses.fake_tensor.FakeTensorMode")
_FAKE_MODE_MARK = _attribute(
    "torch._subclasses.fake_tensor.FakeTensorMode.fake_tensor_converter", _a_fake_mode, is_essential=False
)
_attribute("torch._subclasses.fake_tensor.FakeTensorMode._mode_key", _a_fake_mode, is_essential=False)
if RELEASE >= (2, 12):
    _declare("torch.utils._python_dispatch.TorchDispatchMode._should_skip_dynamo")


class DispatchMode(_Mode):
    """A dispatch mode whose handler is called directly."""

    if TYPE_CHECKING:

        def __init__(self) -> None: ...

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise each call goes through a wrapper that imports Dynamo and costs microseconds.
        return False


class FakeSlotMode(DispatchMode):
    """A mode that `fill_slot` puts into `FAKE_SLOT`."""

    _mode_key = FAKE_SLOT


_DUAL_LEVEL = _declare("torch.autograd.forward_ad._current_level", is_essential=True)


def has_dual_level() -> bool:
    """Whether forward-mode gradients are being computed."""
    level: int = getattr(torch.autograd.forward_ad, _DUAL_LEVEL)
    return level >= 0


def in_pytorchs_fake_mode() -> bool:
    """Whether `FAKE_SLOT` holds PyTorch's own `FakeTensorMode`."""
    return hasattr(mode_in_slot(FAKE_SLOT), _FAKE_MODE_MARK)


# ---- Tensors and storages


class WrapperArguments(NamedTuple):
    """The parameters of `make_wrapper`, in its order. PyTorch parses positions faster than keywords."""

    cls: type[torch.Tensor]
    size: tuple[int | torch.SymInt, ...]
    strides: tuple[int | torch.SymInt, ...]
    storage_offset: int | torch.SymInt = 0
    memory_format: torch.memory_format | None = None
    dtype: torch.dtype | None = None
    layout: torch.layout = torch.strided
    device: torch.device | None = None
    pin_memory: bool = False
    requires_grad: bool = False
    # With "strides", C++ sends its questions about strides to `__torch_dispatch__`.
    dispatch_sizes_strides_policy: str | None = None
    dispatch_device: bool = False
    dispatch_layout: bool = False
    extra_dispatch_keys: None = None
    storage_size: int | torch.SymInt | None = None


# Makes an instance of a tensor subclass that has metadata and no data.
make_wrapper: Callable[..., Any] = _find("torch.Tensor._make_wrapper_subclass")
# As a subclass's `__torch_function__`, this turns that protocol and its cost off.
no_torch_function: Any = _find("torch._C._disabled_torch_function_impl")
# C++'s own `data` setter, `device`, `to` and `untyped_storage`, whatever a subclass puts in their place.
base_set_data: Callable[[torch.Tensor, torch.Tensor], None] = _find("torch._C.TensorBase.data.__set__")
base_device: Callable[[torch.Tensor], torch.device] = _find("torch._C.TensorBase.device.__get__")
base_to: Callable[..., torch.Tensor] = _find("torch._C.TensorBase.to")
base_storage: Callable[[torch.Tensor], torch.UntypedStorage] = _find("torch._C.TensorBase.untyped_storage")
# Exchanges what two Python tensors stand for in C++.
swap_contents: Callable[[torch.Tensor, torch.Tensor], None] = _find("torch._C._swap_tensor_impl")
# Mark a tensor as one that reads conjugated or negated.
set_conj: Callable[[torch.Tensor, bool], None] = _find("torch._C._set_conj")
set_neg: Callable[[torch.Tensor, bool], None] = _find("torch._C._set_neg")
# Whether autograd takes a tensor for a view of another.
is_view: Callable[[torch.Tensor], bool] = _find("torch.Tensor._is_view")
# Whether `vmap` or another transform of `torch.func` has wrapped a tensor.
is_transformed: Callable[[torch.Tensor], bool] = _find("torch._C._functorch.is_functorch_wrapped_tensor")
# Whether any size or stride is a `SymInt`.
has_symbolic_sizes: Callable[[torch.Tensor], bool] = _find("torch.Tensor._has_symbolic_sizes_strides.__get__")
# Equal for all Python objects of one storage.
storage_id: Callable[[torch.UntypedStorage], int] = _find("torch.UntypedStorage._cdata.__get__")
# Equal for all Python objects over one generator. Dispatch makes a new object for each call.
generator_id: Callable[[torch.Generator], int] = _find("torch.Generator._cdata.__get__")


class StorageLookalike:
    """The base of a stand-in for a storage. Libraries tell storages apart by this attribute."""

    def __init__(self, identity: int) -> None:
        self._cdata = identity


class TypedFakeStorage:
    """A fake tensor's storage as FSDP1 asks for it, which counts in elements."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._bytes, self._itemsize = tensor.untyped_storage(), tensor.element_size()

    def _size(self) -> int:
        return self._bytes.nbytes() // self._itemsize

    def _resize_(self, elements: int) -> None:
        self._bytes.resize_(elements * self._itemsize)

    def _data_ptr(self) -> int:
        return self._bytes.data_ptr()


TYPED_STORAGE = _location("torch.Tensor._typed_storage")


def _flag_makes_a_parameter() -> bool:
    tensor: torch.Tensor = torch.empty(0).as_subclass(type("Subclass", (torch.Tensor,), {}))
    setattr(tensor, PARAMETER_FLAG, True)
    return isinstance(tensor, torch.nn.Parameter)


# The attribute by which a tensor of a subclass passes for an `nn.Parameter`.
PARAMETER_FLAG = _declare("torch.Tensor._is_param", _flag_makes_a_parameter)

# ---- Sparse tensors

# Whether a call of the overload of this qualified name finds any kernel, given a key such as `SparseCPU`.
reaches_kernel: Callable[[str, str], bool] = _find("torch._C._dispatch_has_computed_kernel_for_dispatch_key")
# The parts of a COO tensor, coalesced or not.
raw_indices: Callable[[torch.Tensor], torch.Tensor] = _find("torch.Tensor._indices")
raw_values: Callable[[torch.Tensor], torch.Tensor] = _find("torch.Tensor._values")
coo_from_parts: OpOverloadPacket = _find("torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors")
sparse_sparse_matmul: OpOverloadPacket = _find("torch.ops.aten._sparse_sparse_matmul")
# From sorted row indices to the offsets of CSR. Libraries for graphs call it.
COMPRESS_INDICES = _location("torch._convert_indices_from_coo_to_csr")
_declare("torch.Tensor._nnz")
for _name in "_indices", "_values", "_nnz":
    _declare(f"torch.ops.aten.{_name}")


class CountsEntries:
    """For a sparse tensor whose number of entries may be symbolic."""

    def count_entries(self) -> Any:
        """What models get when they ask for that number."""
        raise NotImplementedError

    def _nnz(self) -> Any:
        return self.count_entries()


# ---- Jagged nested tensors

_JAGGED_MODULE = "torch.nested._internal.nested_tensor"
_JAGGED = f"{_JAGGED_MODULE}.NestedTensor"
_jagged_class = _find(_JAGGED)


def _a_jagged_tensor() -> object:
    return _jagged_class(torch.empty(0), torch.zeros(1, dtype=torch.int64))


def _jagged_attribute(name: str) -> str:
    return _attribute(f"{_JAGGED}.{name}", _a_jagged_tensor, is_essential=False)


# Its values, offsets, lengths and ragged axis, and the dict in which it keeps its extreme lengths.
jagged_fields: Callable[[torch.Tensor], tuple[Any, Any, Any, int]] = attrgetter(
    *map(_jagged_attribute, ("_values", "_offsets", "_lengths", "_ragged_idx"))
)
jagged_cache: Callable[[torch.Tensor], dict[str, Any]] = attrgetter(_jagged_attribute("_metadata_cache"))
# The tensor by which views are dispatched, the constructor, the extreme lengths, and the ragged size times a number.
JAGGED_DUMMY = _location(f"{_JAGGED_MODULE}._nt_view_dummy")
NEW_JAGGED = _location(f"{_JAGGED}.__new__")
JAGGED_SHORTEST = _location(f"{_JAGGED}._get_min_seqlen")
JAGGED_LONGEST = _location(f"{_JAGGED}._get_max_seqlen")
RAGGED_TIMES = _location("torch.nested._internal.nested_int.NestedIntNode.mul")
longest_sequence: Callable[[torch.Tensor], Any] = methodcaller(JAGGED_LONGEST.name)
# Takes the padded tensor, the offsets, the ragged axis, the two extreme lengths and the sum of all lengths.
jagged_from_padded: Callable[..., torch.Tensor] = _find(f"{_JAGGED_MODULE}.nested_from_padded")


def make_jagged(
    values: torch.Tensor, offsets: torch.Tensor, lengths: torch.Tensor | None, axis: int, cache: dict[str, Any]
) -> torch.Tensor:
    """A nested tensor that autograd does not take for a view of its values."""
    made: torch.Tensor = _jagged_class(values, offsets, lengths=lengths, _ragged_idx=axis, _metadata_cache=cache)
    return made


# ---- Symbolic numbers

_declare("torch.fx.experimental.sym_node.SymNode._graph_repr")
_declare("torch.fx.experimental.symbolic_shapes.ShapeEnv._maybe_evaluate_static")
_a_node = _lazy("torch.fx.experimental.sym_node.SymNode")
_attribute("torch.fx.experimental.sym_node.SymNode._hint", lambda: _a_node(1, None, int, 1), is_essential=False)


def is_python_operator(frame: FrameType) -> bool:
    """Whether a frame is the one through which a binary operator of Python's on a `SymInt` reaches its node."""
    return frame.f_code.co_name == "binary_magic_impl"


# What turns the node that an operator of `SymInt` gave into its result. Earlier releases fail on our constant ones.
NODE_WRAPPERS = [_location("torch.fx.experimental.sym_node.wrap_node")] if RELEASE < (2, 13) else []


class SymNodeBase:
    """The private part of what PyTorch asks of the node inside a `SymInt`."""

    __slots__ = ()
    # An example value. Ours have none.
    _hint = None

    def _graph_repr(self) -> str:
        return repr(self)


class ShapeEnvBase:
    """The private part of what PyTorch asks of a node's `shape_env`."""

    def _maybe_evaluate_static(self, expr: Any, **_: object) -> bool | None:
        """The value of a sympy condition if it is a constant."""
        return bool(expr) if expr.is_Atom and not expr.free_symbols else None


# ---- Modules

# Keys of `vars(module)`: its own parameters, buffers and children by name, and the buffers that are not saved.
PARAMETER_TABLE = _attribute("torch.nn.Module._parameters", torch.nn.Module)
BUFFER_TABLE = _attribute("torch.nn.Module._buffers", torch.nn.Module)
CHILD_TABLE = _attribute("torch.nn.Module._modules", torch.nn.Module)
UNSAVED_BUFFERS = _attribute("torch.nn.Module._non_persistent_buffers_set", torch.nn.Module)
# The keys of all its tables of hooks, which are named like this one.
_attribute("torch.nn.Module._forward_hooks", torch.nn.Module)
HOOK_TABLES = tuple(name for name in vars(torch.nn.Module()) if "_hooks" in name)
# Where `Module.compile` puts the callable that `module(...)` then calls.
CALL_OVERRIDE = _declare("torch.nn.Module._compiled_call_impl", is_essential=True)
# What `module(...)` calls otherwise: the hooks and `forward`.
plain_call_of: Callable[[torch.nn.Module], Callable[..., Any]] = attrgetter(
    _declare("torch.nn.Module._call_impl", is_essential=True)
)

_WRAPPED_MODULE = _attribute(
    "torch._dynamo.eval_frame.OptimizedModule._orig_mod",
    lambda: torch.compile(torch.nn.Identity(), backend="eager"),
    is_essential=False,
)


@singledispatch
def uncompiled(module: torch.nn.Module) -> Any:
    """The module that `torch.compile` has wrapped. Any other module is returned as it is.

    The front end registers what it gives for a TorchScript module.
    """
    return getattr(module, CHILD_TABLE).get(_WRAPPED_MODULE, module)


# ---- TorchScript

# The class of objects that live in C++, modules among them.
NativeObject: Any = _find("torch._C.ScriptObject")
# What a call of a script function, and of a script method, comes through.
SCRIPT_CALLS = _location("torch._C.ScriptFunction.__call__"), _location("torch._C.ScriptMethod.__call__")
inline_calls: Callable[[Any], None] = _find("torch._C._jit_pass_inline")
# Gives the compiler the names that a Python function sees.
SCRIPT_NAMES = _location("torch._jit_internal.createResolutionCallbackFromClosure")
parse_schema: Callable[[str], FunctionSchema] = _find("torch._C.parse_schema")
_method_names = methodcaller(_declare("torch._C.ScriptObject._method_names"))
_GET_METHOD = _declare("torch._C.ScriptObject._get_method")
# The C++ object inside a `ScriptModule`.
native_module: Callable[[torch.nn.Module], Any] = attrgetter(
    _attribute("torch.jit.ScriptModule._c", lambda: torch.jit.RecursiveScriptModule(None), is_essential=False)  # type: ignore[attr-defined]
)


def script_methods(native: Any) -> dict[str, Any]:
    """The compiled methods of a C++ module, by name."""
    return {name: getattr(native, _GET_METHOD)(name) for name in _method_names(native)}


# ---- Nested containers, with the types that libraries have registered, such as the outputs of transformers

tree_leaves: Callable[[object], list[Any]] = _find("torch.utils._pytree.tree_leaves")
tree_map: Callable[[Callable[[Any], object], object], Any] = _find("torch.utils._pytree.tree_map")

# ---- Functions that are replaced during a trace, and the tables in which PyTorch lists functions by identity

# Whether `wrap_triton` makes an operator of a kernel's launch, for compilers.
WRAPS_TRITON = _location("torch._library.triton.is_wrap_triton_enabled")
# What every operator that takes functions comes through, before autograd sees it.
CALL_HIGHER_ORDER = _location("torch._ops.HigherOrderOperator.__call__")
# What `flex_attention` warns with, in the releases in which it warns.
FLEX_WARNINGS = [_declare("torch.nn.attention.flex_attention._warn_once")] if RELEASE >= (2, 9) else []
# What `nn.utils.rnn` calls to pack and pad.
PACK_SEQUENCE = _location("torch._VF._pack_padded_sequence")
PAD_SEQUENCE = _location("torch._VF._pad_packed_sequence")
# What `torch.cuda.device` calls on entry and on exit.
EXCHANGE_DEVICE = _location("torch.cuda._exchange_device")
MAYBE_EXCHANGE_DEVICE = _location("torch.cuda._maybe_exchange_device")
# `torch.autocast("cuda")` turns itself off if this says so.
AUTOCAST_UNAVAILABLE = _location("torch.cuda.amp.common.amp_definitely_not_available")
# The fast paths of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`.
MULTI_HEAD_ATTENTION = _location("torch._native_multi_head_attention")
ENCODER_LAYER = _location("torch._transformer_encoder_layer_fwd")
# What `sdpa_kernel` reads the order of attention's kernels from, and writes it to.
GET_ATTENTION_PRIORITIES = _location("torch._C._get_sdp_priority_order")
SET_ATTENTION_PRIORITIES = _location("torch._C._set_sdp_priority_order")
# What `torch.backends.cuda.can_use_flash_attention` and its like ask.
CAN_USE_FLASH_ATTENTION = _location("torch._C._can_use_flash_attention")
CAN_USE_EFFICIENT_ATTENTION = _location("torch._C._can_use_mem_efficient_attention")
CAN_USE_CUDNN_ATTENTION = _location("torch._C._can_use_cudnn_attention")
HAS_FLASH_ATTENTION = _location("torch._C._is_flash_attention_available")
# The compiled functions that `torch.nn.functional` wraps.
nn_builtins: Any = _find("torch._C._nn")
for _name in "max_pool{}d_with_indices", "adaptive_max_pool{}d":
    for _count in 2, 3:
        _declare(f"torch._C._nn.{_name.format(_count)}", is_essential=True)
_declare("torch._C._nn.adaptive_avg_pool2d")
# The tensor types for which optimizers and gradient clipping take their list operators.
FOREACH_TYPE_LISTS: tuple[list[type], ...] = (
    _find("torch.optim.optimizer._foreach_supported_types"),
    _find("torch.utils._foreach_utils._foreach_supported_types"),
)
# Sorts their tensors by device and dtype.
GROUP_TENSORS = _location("torch._C._group_tensors_by_device_and_dtype")
# The factories that `with torch.device(...)` acts on. The first call fixes the list.
device_factories: Callable[[], set[object]] = _find("torch.utils._device._device_constructors")
# TorchScript's table from a Python function to the operator that it compiles to.
find_script_builtin: Callable[[object], str | None] = _find("torch.jit._builtins._find_builtin")
register_script_builtin: Callable[[object, str], None] = _find("torch.jit._builtins._register_builtin")

_DYNAMO_FOLDING_TABLES = (
    _declare("torch._dynamo.variables.torch.constant_fold_functions"),
    _declare("torch._dynamo.variables.torch.constant_fold_functions_need_guards"),
)
_DYNAMO_RULES = _declare("torch._dynamo.trace_rules.get_torch_obj_rule_map")
_declare("torch._dynamo.trace_rules.get_torch_obj_rule_map.cache_info")


def is_dynamo_loaded() -> bool:
    """Whether the compiler behind `torch.compile` was imported, which takes about a second."""
    return "torch._dynamo" in sys.modules


def compiles_for_itself(frame: FrameType) -> bool:
    """Whether this code calls `torch.compile` only to capture a function for an operator, as `torch.cond` does."""
    return str(frame.f_globals.get("__name__")).startswith(("torch._higher_order_ops.", "torch.nn.attention."))


def is_compile_wrapper(frame: FrameType) -> bool:
    """Whether a frame is that of a function which `torch.compile` returned."""
    name = "compile_wrapper" if RELEASE >= (2, 8) else "_fn"
    return frame.f_code.co_name == name and frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"


def dynamo_function_tables() -> list[dict[object, object]]:
    """The tables keyed by function that Dynamo has filled so far. Nothing is imported or filled for this."""
    folding = sys.modules.get("torch._dynamo.variables.torch")
    tables = [getattr(folding, name) for name in _DYNAMO_FOLDING_TABLES if hasattr(folding, name)]
    rules = getattr(sys.modules.get("torch._dynamo.trace_rules"), _DYNAMO_RULES, None)
    if rules is not None and rules.cache_info().currsize:
        tables.append(rules())
    return tables


# ---- Regions under `torch.compile`

CAN_SCHEDULE = RELEASE >= (2, 13)
_WRAPPERS = "torch._dynamo.eval_frame"
# The functions in that module by which a wrapper chooses Dynamo's callback, sets it, and removes it again.
CHOOSE_CALLBACK = _declare(f"{_WRAPPERS}._callback_from_stance")
START_CALLBACK, SET_CALLBACK = _declare(f"{_WRAPPERS}._maybe_set_eval_frame"), "set_eval_frame"
# The modules of settings that decide a schedule. The first takes the `options` of `torch.compile`.
COMPILER_SETTINGS = "torch._inductor.config", "torch._functorch.config"
MAKE_OPTIMIZER_STATE = _declare("torch.optim.Adam._init_group")
no_autocast: Callable[[], AbstractContextManager[None]] = _find("torch._C._DisableAutocast")
# False inside the `forward` of a custom function, and in inference mode.
has_forward_gradients: Callable[[], bool] = _find("torch._C._is_fwd_grad_enabled")
# The `shape` and `dtype` of each gradient that a node takes.
gradient_layouts: Callable[[Any], Any] = attrgetter(_declare("torch.autograd.graph.Node._input_metadata"))
# Called with a view and a tensor like its base, this gives the same view of that tensor.
view_again: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = _find("torch.Tensor._view_func_unsafe")
suggested_memory_format: Callable[[torch.Tensor], torch.memory_format] = _lazy(
    "torch._prims_common.suggest_memory_format"
)
_innermost_backend = _lazy(f"{_WRAPPERS}.{'innermost_backend' if CAN_SCHEDULE else 'innermost_fn'}")
# A block in which operators are taken apart in Python, as they are while Dynamo's graph is traced.
python_dispatcher: Callable[[], AbstractContextManager[None]] = _lazy("torch._dispatch.python.enable_python_dispatcher")
_RUNNING_DDP = _declare("torch.nn.parallel.DistributedDataParallel._active_ddp_module")
_SETTINGS_DICT = _declare("torch._inductor.config._get_dict")
if CAN_SCHEDULE:
    _top_saved_tensor_hooks = _find("torch._C._autograd._top_saved_tensors_default_hooks")


def dynamo_wrappers() -> Any:
    """The module with the wrappers that `torch.compile` and `torch.compiler.disable` return."""
    return _resolve(_WRAPPERS)


def bucket_bytes_of_running_ddp() -> float:
    """The size of a bucket of the DDP whose forward pass is running, if Dynamo splits graphs for it. Else infinity."""
    ddp = getattr(torch.nn.parallel.DistributedDataParallel, _RUNNING_DDP)
    return ddp.bucket_bytes_cap if ddp is not None and dynamo_wrappers().config.optimize_ddp else float("inf")


def resumes_in_callers() -> bool:
    """Whether, after a graph break inside a function, Dynamo's next graph goes on past that function's end."""
    return bool(getattr(dynamo_wrappers().config, "nested_graph_breaks", False))


def callback_of(wrapper: Any) -> object:
    """What Dynamo would call for the frames of a function that `torch.compile` returned. None for another function."""
    names = getattr(getattr(wrapper, "__code__", None), "co_freevars", ())
    return wrapper.__closure__[names.index("callback")].cell_contents if "callback" in names else None


def backend_of(callback: object) -> Any:
    """The backend that `torch.compile` made for such a callback."""
    return _innermost_backend(callback)


def changed_settings(module: Any) -> dict[str, Any]:
    """The settings in one of `COMPILER_SETTINGS` that differ from their defaults."""
    return dict(getattr(module, _SETTINGS_DICT)(skip_default=True))


def saved_tensor_hooks() -> Any:
    """The innermost pair of functions that pack and unpack what autograd saves, or None."""
    return _top_saved_tensor_hooks(True)


def graph_break_location() -> Location:
    """The function that asks Dynamo for a graph break, as optimizers do around their step."""
    return Location(_resolve("torch._dynamo"), "graph_break")


def checkpoint_location() -> Location:
    """Where `torch.utils.checkpoint.checkpoint` keeps the function that does its work, from its first call on."""
    function = _resolve("torch.utils.checkpoint.checkpoint").__wrapped__
    if "__dynamo_disable" not in vars(function):
        vars(function)["__dynamo_disable"] = torch.compiler.disable(function)
    return Location(function, "__dynamo_disable")


# ---- What a whole script needs replaced

# What starts CUDA's driver, and what tells C++'s accelerator.
START_CUDA = _location("torch.cuda._lazy_init")
ACCELERATOR = _location("torch._C._accelerator_getAccelerator"), _location("torch._C._get_accelerator")
if RELEASE >= (2, 10):
    SET_ALLOCATOR_SETTINGS = _location("torch._C._accelerator_setAllocatorSettings")
else:
    SET_ALLOCATOR_SETTINGS = _location("torch.cuda.memory._set_allocator_settings")
MEMORY_HISTORY = _location("torch.cuda.memory._record_memory_history"), _location("torch.cuda.memory._dump_snapshot")
# What `Module.to` reads its arguments with.
PARSE_TO = _location("torch._C._nn._parse_to")
_DEVICE_MODULE = _resolve("torch.utils._device")
_CURRENT_DEVICE = _declare("torch.utils._device.CURRENT_DEVICE", is_essential=True)
_COLLATE_FUNCTIONS = "torch.utils.data._utils.collate.default_collate_fn_map"
_declare(_COLLATE_FUNCTIONS)
_LOADER_WORKER = "torch.utils.data._utils.worker"
_WORKER_LOOP = _declare(f"{_LOADER_WORKER}._worker_loop")
_NEW_SHARED = _declare("torch.UntypedStorage._new_using_fd_cpu")
_SHARE = _declare("torch.UntypedStorage._share_fd_cpu_")
# A storage of so many bytes over a file's descriptor, which it duplicates.
map_shared_storage = _lazy("torch.UntypedStorage._new_shared_fd_cpu")
_DDP = "torch.nn.parallel.distributed"
_DDP_SYNCHRONIZATION = [
    (owner, _declare(f"{owner}.{name}"))
    for owner, name in [
        (_DDP, "_verify_param_shape_across_processes"),
        (_DDP, "_sync_module_states"),
        (f"{_DDP}.DistributedDataParallel", "_sync_buffers"),
    ]
]


def collate_functions() -> dict[type, Callable[..., Any]]:
    """How a DataLoader makes a batch of each type of sample."""
    functions: dict[type, Callable[..., Any]] = _resolve(_COLLATE_FUNCTIONS)
    return functions


def loader_worker() -> Location:
    """The function that a DataLoader's worker process runs."""
    return Location(_resolve(_LOADER_WORKER), _WORKER_LOOP)


def shared_storage_functions() -> tuple[Location, Location]:
    """The methods that make a new storage in /dev/shm, and that move one there and give its descriptor."""
    return Location(torch.UntypedStorage, _NEW_SHARED), Location(torch.UntypedStorage, _SHARE)


def ddp_synchronization() -> list[Location]:
    """The functions by which DDP compares and sends weights and buffers, in compiled code that reads them."""
    return [Location(_resolve(owner), name) for owner, name in _DDP_SYNCHRONIZATION]


_FSDP_UTILITIES = "torch.distributed.fsdp._common_utils"
_NO_DISPATCH = _declare(f"{_FSDP_UTILITIES}.no_dispatch")


def fsdp_dispatch_switch() -> Location:
    """The context manager with which FSDP1 switches Python's dispatch off."""
    return Location(_resolve(_FSDP_UTILITIES), _NO_DISPATCH)


_FSDP_OPTIMIZERS = "torch.distributed.fsdp._optim_utils"
_GATHER_STATE_INFO = _declare(f"{_FSDP_OPTIMIZERS}._allgather_state_info")
_MAP_STATE_KEYS = _declare(f"{_FSDP_OPTIMIZERS}._map_param_key_to_optim_keys")


def fsdp_optimizer_gathers() -> list[Location]:
    """The functions by which FSDP1 learns which parameters have optimizer state on any rank, and of what kind."""
    return [Location(_resolve(_FSDP_OPTIMIZERS), name) for name in (_MAP_STATE_KEYS, _GATHER_STATE_INFO)]


_GROUPS = "torch.distributed.distributed_c10d"
_DEFAULT_DEVICE = _declare(f"{_GROUPS}._get_pg_default_device")


def device_of_group() -> Location:
    """The function that tells on which type of device a process group takes its tensors."""
    return Location(_resolve(_GROUPS), _DEFAULT_DEVICE)


def pipeline_handshake(stage_class: type) -> list[Location] | None:
    """How a pipeline's stage sends and receives shapes, and its two votes on inferring them. Not in early releases."""
    names = "_send_meta", "_recv_meta", "_warmup_forward_vote", "_warmup_backward_result"
    return (
        [Location(stage_class, name) for name in names] if all(hasattr(stage_class, name) for name in names) else None
    )


def gradients_of_outputs(stage: Any) -> object:
    """The message in which the next stage of a pipeline describes the gradients that it will send."""
    outputs = stage._stage_meta.outputs
    gradients = [
        dataclasses.replace(output, requires_grad=False) if output.requires_grad else None for output in outputs
    ]
    return _resolve("torch.distributed.pipelining._utils._StageBackwardMeta")(backward_metas=tuple(gradients))


# ---- Distributed training

# The store for a process group that sends nothing. Importing it registers the back end "fake".
fake_store: Callable[[], Any] = _lazy("torch.testing._internal.distributed.fake_pg.FakeStore")
_boxed = methodcaller(_declare("torch._C._distributed_c10d.Work.boxed"))
_work_of = _lazy("torch._C._distributed_c10d._create_work_from_future")
_SHARD_PATH = "torch.distributed.tensor.DTensor._local_tensor"
_SHARD = _declare(_SHARD_PATH)
# The namespaces of the collective operators that return their results.
FUNCTIONAL_COLLECTIVES = (_declare("torch.ops._c10d_functional"), _declare("torch.ops._c10d_functional_autograd"))
# The shape, strides and dtype of the whole tensor that a DTensor stands for.
tensor_meta: Callable[..., object] = _lazy("torch.distributed.tensor._dtensor_spec.TensorMeta")
_PROPAGATOR = "torch.distributed.tensor._sharding_prop.ShardingPropagator"
_CHOOSE_SHARDING = _declare(f"{_PROPAGATOR}.propagate_op_sharding_non_cached")
_WHOLE_RESULTS = _declare(f"{_PROPAGATOR}._propagate_tensor_meta_non_cached")
_COSTS = "torch.distributed.tensor._collective_utils"
_OPERAND_BYTES = _declare(f"{_COSTS}.spec_to_bytes")
process_group_named: Callable[[str], Any] = _lazy("torch.distributed.distributed_c10d._resolve_process_group")
if RELEASE >= (2, 11):
    _clear_shardings = _lazy("torch.distributed.tensor.debug._clear_sharding_prop_cache")
    _clear_planners = _lazy("torch.distributed.tensor._redistribute.clear_redistribute_planner_cache")
else:
    _clear_shardings = _lazy(
        "torch.distributed.tensor.DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear"
    )
    _clear_planners = _lazy("torch.distributed.tensor._redistribute._gen_transform_infos.cache_clear")


def sharding_propagation() -> tuple[Location, Location, Location]:
    """Where DTensor chooses how a call is sharded, finds its whole results' layouts, and sizes an operand to send."""
    owner, costs = _resolve(_PROPAGATOR), _resolve(_COSTS)
    return Location(owner, _CHOOSE_SHARDING), Location(owner, _WHOLE_RESULTS), Location(costs, _OPERAND_BYTES)


# Early releases make a DTensor in Python, and 2.6 sets up its random state with the first one.
MAKE_WRAPPER = _location("torch.Tensor._make_wrapper_subclass")
DTENSOR_MODULE = "torch.distributed.tensor._api"
if RELEASE < (2, 7):
    _declare(f"{DTENSOR_MODULE}.is_rng_supported_mesh")


def forget_meshes() -> None:
    """Empty DTensor's caches. They would hand a later, equal mesh one whose process groups are gone."""
    if "torch.distributed.tensor" in sys.modules:
        _clear_shardings()
        _clear_planners()


def finished_work() -> object:
    """What a collective operator returns for its caller to wait on."""
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result([])
    return _boxed(_work_of(future))


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, as the very object that it holds. Any other tensor is its own part."""
    shard: torch.Tensor = getattr(tensor, _SHARD, tensor)
    if shard is tensor and type(tensor).__name__ == "DTensor":
        raise MovedNameError(_SHARD_PATH)
    return shard


def elastic_launch_parts(launch: Any) -> tuple[Any, Any]:
    """Return the `LaunchConfig` of an `elastic_launch`, and the program or function that each of its ranks runs."""
    return launch._config, launch._entrypoint


def chosen_device() -> torch.device | None:
    """The default device, if one was chosen. `torch.get_default_device` would make a tensor there to tell."""
    device: torch.device | None = getattr(_DEVICE_MODULE, _CURRENT_DEVICE)
    return device
