"""Running the nodes of an exported program's graph. A node can name only an operator or one of a few functions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ... import torch_private
from ...core.checks import require
from ...runtime.errors import UnsupportedOpError
from ...runtime.foreign_text import noted_line, printable
from ...runtime.locations import Scope, SourceLocation
from ...tracing.dispatch import current
from ..engine.symbols import term_of
from .archive import Document, device_of, dtype_of

# By their numbers in the format's schema.
_KEYWORD = 2
_LAYOUTS = {1: torch.sparse_coo, 2: torch.sparse_csr, 3: torch.sparse_csc, 7: torch.strided}
_MEMORY_FORMATS = {
    1: torch.contiguous_format,
    2: torch.channels_last,
    3: torch.channels_last_3d,
    4: torch.preserve_format,
}
_PLAIN = ("as_int", "as_ints", "as_string", "as_strings", "as_bool", "as_bools", "as_int_lists")
_ATEN = "torch.ops.aten"
_ARITHMETIC = "add sub mul floordiv truediv mod neg pos eq ne lt le gt ge and_ or_"
# A damaged file could ask for a number that takes hours to compute.
_HIGHEST_POWER = 64


class _Name(str):
    """An argument that is the result of an earlier node."""


class _Step(NamedTuple):
    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[Any]
    place: SourceLocation


def _with_gradients(enabled: bool, body: Program, *operands: Any) -> list[Any]:
    with torch.set_grad_enabled(enabled and torch.is_grad_enabled()):
        return body.run(operands)


def _with_autocast(device: str, dtype: Any, enabled: bool, cache: bool | None, body: Program, *operands: Any) -> Any:
    with torch.autocast(device, dtype, enabled, cache):
        return body.run(operands)


def _while_loop(test: Program, body: Program, carried: Sequence[Any], others: Sequence[Any]) -> Sequence[Any]:
    while test.run([*carried, *others])[0]:
        carried = body.run([*carried, *others])
    return carried


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int) and exponent > _HIGHEST_POWER:
        raise UnsupportedOpError(f"the program raises a size to a power above {_HIGHEST_POWER}")
    return base**exponent


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in ("int", "float", "min", "max", "not", "ite")},
    **{f"math.{name}": getattr(math, name) for name in ("trunc", "floor", "ceil")},
    "_operator.pow": _power,
    torch_private.EXPORTED_SQUARE_ROOT: lambda number: number**0.5,
    f"{_ATEN}.sym_size.int": lambda tensor, dim: tensor.size(dim),
    f"{_ATEN}.sym_stride.int": lambda tensor, dim: tensor.stride(dim),
    f"{_ATEN}.sym_numel.default": lambda tensor: tensor.numel(),
    f"{_ATEN}._assert_scalar.default": lambda test, text: require(term_of(test), "{}", printable(text)),
    f"{_ATEN}._assert_tensor_metadata.default": lambda *_, **__: None,
    f"{_ATEN}.sym_constrain_range_for_size.default": lambda *_, **__: None,
    "torch.ops.higher_order.wrap_with_set_grad_enabled": _with_gradients,
    "torch.ops.higher_order.wrap_with_autocast": _with_autocast,
    "torch.ops.higher_order.cond": lambda test, then, other, operands: (then if test else other).run(operands),
    "torch.ops.higher_order.while_loop": _while_loop,
}


def _function_named(target: str) -> Callable[..., Any]:
    """Operators that pass the dispatcher meet only fake tensors. TorchScript's others, such as `save`, would run."""
    if target in _FUNCTIONS:
        return _FUNCTIONS[target]
    name = printable(target.removeprefix("torch.ops."))
    library, stem, overload = [*name.split("."), "", ""][:3]
    qualified = f"{library}::{stem}" + ("" if overload == "default" else f".{overload}")
    if name != target and overload and torch_private.is_dispatched(qualified):
        return getattr(getattr(getattr(torch.ops, library), stem), overload)  # type: ignore[no-any-return]

    def refuse(*_: Any, **__: Any) -> None:
        raise UnsupportedOpError(f"the program calls {name}, which is no operator of the libraries that are loaded")

    return refuse


def _argument(argument: Document) -> Any:
    """An argument as Python's own value, with a `_Name` for each result of a node."""
    ((kind, value),) = argument.items()
    if kind in _PLAIN:
        return value
    readers: dict[str, Callable[[Any], Any]] = {
        "as_none": lambda _: None,
        "as_float": float,
        "as_floats": lambda items: list(map(float, items)),
        "as_complex": lambda parts: complex(float(parts["real"]), float(parts["imag"])),
        "as_name": _Name,
        "as_tensor": lambda tensor: _Name(tensor["name"]),
        "as_tensors": lambda tensors: [_Name(tensor["name"]) for tensor in tensors],
        "as_scalar_type": dtype_of,
        "as_device": device_of,
        "as_layout": _LAYOUTS.__getitem__,
        "as_memory_format": _MEMORY_FORMATS.__getitem__,
        "as_graph": lambda inner: Program(inner["graph"]),
    }
    if kind in readers:
        return readers[kind](value)
    # The rest are a size, a number or a tensor that may be of several kinds, or a list of such.
    return list(map(_argument, value)) if isinstance(value, list) else _argument(value)


def _names_in(item: Any) -> list[str]:
    return [leaf for leaf in torch_private.tree_leaves(item) if isinstance(leaf, _Name)]


class Program:
    """A graph, ready to run. Each value is dropped after its last use, as in the module that PyTorch would load."""

    def __init__(self, graph: Document) -> None:
        self._inputs, self._outputs = (list(map(_argument, graph[part])) for part in ("inputs", "outputs"))
        self._devices = {
            name: device_of(graph["tensor_values"][name]["device"])
            for name in _names_in(self._inputs)
            if name in graph["tensor_values"]
        }
        self._scopes: dict[str, Scope] = {}
        self._steps = list(map(self._step, graph["nodes"]))
        last_use = dict.fromkeys(_names_in(self._inputs), -1)
        for number, step in enumerate(self._steps):
            read = _names_in((step.args, step.kwargs))
            if unknown := set(read) - last_use.keys():
                raise ValueError(f"a node reads {min(unknown)}, which nothing before it gives")
            last_use |= dict.fromkeys([*read, *_names_in(step.results)], number)
        for name in dict.fromkeys(_names_in(self._outputs)):
            del last_use[name]
        self._dropped: dict[int, list[str]] = {}
        for name, number in last_use.items():
            self._dropped.setdefault(number, []).append(name)

    def __deepcopy__(self, memo: object) -> Program:
        return self

    def _step(self, node: Document) -> _Step:
        # PyTorch 2.6 does not say how an argument was passed, and an operator takes any by its name.
        unsaid = None if node["target"] in _FUNCTIONS else _KEYWORD
        by_name = [given for given in node["inputs"] if (given.get("kind") or unsaid) == _KEYWORD]
        args = [_argument(given["arg"]) for given in node["inputs"] if given not in by_name]
        kwargs = {given["name"]: _argument(given["arg"]) for given in by_name}
        results, notes = list(map(_argument, node["outputs"])), node["metadata"]
        # Each module on the stack is `key,path,class`.
        *_, path, kind = ["", "", *map(printable, notes.get("nn_module_stack", "").rpartition(";")[2].split(","))]
        scope = self._scopes.setdefault(path, Scope(path, kind.rpartition(".")[2])) if kind else None
        file, line, text = noted_line(notes.get("stack_trace", ""))
        name = printable(node.get("name") or next(iter(_names_in(results)), node["target"]))
        place = SourceLocation(file, line, scope, is_saved=True, node=name, quoted=text)
        return _Step(_function_named(node["target"]), args, kwargs, results, place)

    def run(self, operands: Sequence[Any]) -> list[Any]:
        """The graph's outputs for its inputs."""
        recorder, values = current(), dict[str, Any]()
        _bind(self._inputs, operands, values)
        # Export writes `x.device` as a constant, which must follow where `--gpu` or `--device` moves the inputs.
        moved = {device: values[name].device for name, device in self._devices.items()}

        def value_of(leaf: Any) -> Any:
            if isinstance(leaf, torch.device):
                return moved.get(leaf, leaf)
            return values[leaf] if isinstance(leaf, _Name) else leaf

        def filled(item: Any) -> Any:
            return torch_private.tree_map(value_of, item)

        for number, step in enumerate(self._steps):
            recorder.location = step.place
            _bind_results(step.results, step.function(*filled(step.args), **filled(step.kwargs)), values)
            for name in self._dropped.get(number, ()):
                values.pop(name, None)
        return list(filled(self._outputs))


def _bind_results(names: Sequence[Any], result: Any, values: dict[str, Any]) -> None:
    is_several = isinstance(result, tuple | list) and not (len(names) == 1 and isinstance(names[0], list))
    _bind(names, result if is_several else [result], values)


def _bind(names: Sequence[Any], items: Sequence[Any], values: dict[str, Any]) -> None:
    for name, item in zip(names, items):
        if isinstance(name, _Name):
            values[name] = item
        elif isinstance(name, list):
            _bind(name, item, values)
