"""What TorchScript's operators do, as Python functions that keep sizes symbolic."""

from __future__ import annotations

import math
import operator
import re
from collections import namedtuple
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ... import torch_private
from ...symbolic import UndecidedError
from ...torch_messages import Message
from ..engine.conversion import device_of
from ..engine.modelled_device import carrier_of
from ..engine.symbols import SYMBOLIC_TYPES, term_of

# A node of TorchScript's graph.
Node = Any
Primitive = Callable[..., Any]


def _number(item: Any) -> Any:
    return item.item() if isinstance(item, Tensor) else item


def _integer(item: Any) -> Any:
    number = _number(item)
    return int(number) if isinstance(number, bool | torch.SymBool | str) else torch.sym_int(number)


def _tensor_of_number(number: Any) -> Tensor:
    """A traced module computes with its sizes as tensors."""
    is_float, is_bool = isinstance(number, float | torch.SymFloat), isinstance(number, bool | torch.SymBool)
    return torch.full((), number, dtype=torch.float64 if is_float else torch.bool if is_bool else torch.int64)


def _extreme(pick: Callable[[Any, Any], Any], *items: Any) -> Any:
    best, *others = items if len(items) > 1 else items[0]
    for other in others:
        best = pick(best, other)
    return best


def _set_item(container: Any, key: Any, value: Any) -> Any:
    container[key] = value
    return container


def _append(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


def _raise(message: str, class_name: str | None = None) -> None:
    raise torch.jit.Error(f"{class_name or 'RuntimeError'}: {message}")


def _format(shown: Callable[[Any], object], template: str, *items: Any) -> str:
    first, *pieces = template.split("{}")
    return first + "".join(f"{shown(item)}{piece}" for item, piece in zip(items, pieces))


def _formula(item: Any) -> object:
    return [*map(_formula, item)] if isinstance(item, list) else term_of(item)


def _plain(item: Any) -> object:
    if isinstance(item, list):
        return [*map(_plain, item)]
    kinds = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    return kinds[type(item)](item) if isinstance(item, SYMBOLIC_TYPES) else item


def _method(name: str) -> Primitive:
    return lambda owner, *args: getattr(owner, name)(*args)


# For operands of any type.
_ALWAYS: dict[str, Primitive] = {
    "aten::size": lambda tensor, axis=None: list(tensor.shape) if axis is None else tensor.size(axis),
    "aten::stride": lambda tensor, axis=None: list(tensor.stride()) if axis is None else tensor.stride(axis),
    "aten::len": lambda item: item.size(0) if isinstance(item, Tensor) else len(item),
    **{f"aten::{name}": _method(name) for name in ("dim", "numel", "item", "storage_offset", "is_contiguous")},
    **{f"prim::{name}": operator.attrgetter(name) for name in ("device", "is_cuda", "is_meta", "data", "grad")},
    "prim::is_cpu": lambda tensor: tensor.device.type == "cpu",
    "prim::shape": lambda tensor: list(tensor.shape),
    **dict.fromkeys(["aten::Int", "aten::IntImplicit"], _integer),
    **dict.fromkeys(["aten::Float", "aten::FloatImplicit"], lambda item: torch.sym_float(_number(item))),
    "aten::ScalarImplicit": _number,
    "aten::Bool": bool,
    "prim::NumToTensor": _tensor_of_number,
    "prim::tolist": lambda tensor, *_: tensor.tolist(),
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::__not__": operator.not_,
    "aten::__getitem__": operator.getitem,
    "aten::__contains__": operator.contains,
    "aten::_set_item": _set_item,
    "aten::Delete": operator.delitem,
    "aten::append": _append,
    "aten::list": list,
    "aten::dict": dict,
    "aten::__range_length": lambda start, stop, step: torch.sym_max(-((start - stop) // step), 0),
    "aten::__derive_index": lambda index, start, step: start + index * step,
    "prim::ListConstruct": lambda *items: list(items),
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2])),
    "prim::TupleIndex": operator.getitem,
    "prim::CreateObject": SimpleNamespace,
    "prim::RaiseException": _raise,
    **dict.fromkeys(["prim::unchecked_cast", "prim::unchecked_unwrap_optional"], lambda item: item),
    **dict.fromkeys(["prim::Uninitialized", "prim::Print", "aten::warn"], lambda *_: None),
}
_OPERATORS = ("add", "sub", "mul", "floordiv", "neg", "eq", "ne", "lt", "le", "gt", "ge", "pow", "__and__", "__or__")
_METHODS = ("extend", "insert", "pop", "clear", "reverse", "update", "setdefault", "get", "copy", "remove", "index")
# For numbers, lists and dicts. Tensors have operators of the same names.
_WITHOUT_TENSORS: dict[str, Primitive] = {
    **{f"aten::{name}": getattr(operator, name) for name in _OPERATORS},
    **{f"aten::{name}": _method(name) for name in _METHODS},
    **{f"aten::{name}": lambda table, name=name: list(getattr(table, name)()) for name in ("keys", "values", "items")},
    "aten::pow": lambda base, exponent: torch.sym_float(base) ** exponent,
    "aten::add_": operator.iadd,
    "aten::div": operator.truediv,
    "aten::remainder": operator.mod,
    "aten::floor": math.floor,
    "aten::ceil": math.ceil,
    # Looked up at the call, when a trace's patch is in its place.
    "aten::sqrt": lambda number: math.sqrt(number),
    "aten::slice": lambda items, start, stop, step: items[start:stop:step],
    "prim::abs": abs,
    "prim::min": partial(_extreme, torch.sym_min),
    "prim::max": partial(_extreme, torch.sym_max),
}


def primitive_for(node: Node) -> Primitive | None:
    """Return the function of a node's inputs that gives its outputs, or None if there is none."""
    kind = node.kind()
    if kind == "aten::is_contiguous" and node.inputsSize() > 1:
        return _registered(node)
    if kind in _ALWAYS:
        return _ALWAYS[kind]
    if kind in _WITHOUT_TENSORS and all(value.type().kind() != "TensorType" for value in _operands(node)):
        return _WITHOUT_TENSORS[kind]
    match kind:
        case "prim::Constant":
            return node.output().toIValue  # type: ignore[no-any-return]
        case "prim::TupleConstruct":
            return _tuple_maker(node.output().type().str())
        case "prim::TupleUnpack" | "prim::ListUnpack":
            return partial(_unpack, node.outputsSize())
        case "prim::TupleSlice":
            return operator.itemgetter(slice(node.i("beg"), node.i("end")))
        case "prim::ConstantChunk":
            return lambda tensor: _unpack(node.i("chunks"), tensor.chunk(node.i("chunks"), node.i("dim")))
        case "aten::format":
            return partial(_format, _formula if _is_only_shown(node.output()) else _plain)
        case "aten::tensor" | "aten::as_tensor":
            return _new_tensor
        case "prim::PythonOp":
            return partial(_call_python, node)
    return _registered(node)


def _operands(node: Node) -> list[Any]:
    """The inputs whose types choose the overload. What a container's method gets may be anything."""
    inputs = list(node.inputs())
    return inputs[:1] if node.kind().removeprefix("aten::") in _METHODS else inputs


def _is_only_shown(text: Any) -> bool:
    """Whether a string goes into messages alone, so that a size in it may stay a formula."""
    users = [use.user for use in text.uses()]
    return all(
        user.kind() in ("prim::RaiseException", "prim::Print", "aten::warn")
        or (user.kind() == "aten::add" and _is_only_shown(user.output()))
        for user in users
    )


def _unpack(count: int, items: Any) -> Any:
    if len(items) != count:
        raise RuntimeError(f"{len(items)} values cannot be unpacked into {count}")
    return items[0] if count == 1 else items


def _tuple_maker(type_text: str) -> Primitive:
    """The fields of a named tuple show only in its type's text, as in `NamedTuple(a : Tensor, b : int[])`."""
    fields = type_text.partition("(")[2][:-1]
    while (flatter := re.sub(r"\([^()]*\)", "", fields)) != fields:
        fields = flatter
    names = re.findall(r"(\w+) : ", fields)
    return namedtuple("ScriptTuple", names, rename=True) if names else lambda *items: items


def _new_tensor(data: Any, dtype: int | None, device: torch.device | None, requires_grad: bool = False) -> Tensor:
    # TorchScript has numbers for dtypes, which only operators take.
    like = None if dtype is None else torch.ops.aten.empty([0], dtype=dtype)
    made = torch.as_tensor(data, dtype=None if like is None else like.dtype, device=device)
    return made.requires_grad_() if requires_grad else made


def _call_python(node: Node, *inputs: Any) -> Any:
    """Call an `autograd.Function` of a traced module, or what is marked `torch.jit.ignore`."""
    function, constants, values = node.pyobj(), iter(node.scalar_args()), iter(inputs)
    if inputs and isinstance(inputs[0], torch.nn.Module):
        # PyTorch's wrapper of a method would look for the compiled module.
        function = getattr(function, "original_fn", function)
    return function(*[next(constants if source == "c" else values) for source in node.cconv()])


def _registered(node: Node) -> Primitive | None:
    """The overload in `torch.ops` that the node calls."""
    if not node.schema().startswith(node.kind()):
        return None
    schema = torch_private.parse_schema(node.schema())
    namespace, _, name = schema.name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), name, None)
    overload = getattr(packet, schema.overload_name or "default", None)
    written = [argument for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write]
    if overload is None or any("Tensor" not in str(argument.type) for argument in written):
        # A list that is changed in place would be a copy.
        return None
    keywords = [argument.name for argument in schema.arguments if argument.kwarg_only]
    takes_tensors = any("Tensor" in str(part.type) for part in (*schema.arguments, *schema.returns))
    return partial(_call_overload, overload, keywords, _as_cpp_sees if takes_tensors else _plain)


def _as_cpp_sees(item: Any) -> Any:
    return carrier_of(device_of(item)) if isinstance(item, torch.device) else item


def _call_overload(overload: Primitive, keywords: list[str], convert: Callable[[Any], Any], *inputs: Any) -> Any:
    arguments, positional = [*map(convert, inputs)], len(inputs) - len(keywords)
    try:
        return overload(*arguments[:positional], **dict(zip(keywords, arguments[positional:])))
    except RuntimeError as error:
        # TorchScript has checked the types, so it is our values that do not fit.
        if Message.SCHEMA_REFUSES_TYPE.search(error):
            raise UndecidedError(f"TorchScript's {overload} cannot take the fake tensors of a trace") from error
        raise
