"""The ONNX operators by name. Each is a function whose signature says how it takes the node's inputs.

Positional parameters are the inputs, and the type of each says what the function gets:

    Tensor    a MetaTensor
    Shaped    a MetaTensor, or `Elements` if the contents are known
    Numbers   the elements as a list, in which sizes stay symbolic; `Number` is the only element
    Ints      the elements as plain integers, such as axes; `Int` is the only element
    Item      anything, also a sequence (a list) or an empty optional (None)

Attributes come by keyword. A parameter named `outputs` gets the number of the node's outputs.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

from ...core.checks import require
from ...runtime.errors import ArgumentTypeError, UnsupportedOpError
from ...tensor.tensor import MetaTensor
from ..elements import Shaped as Shaped
from ..elements import as_elements, as_shaped, as_tensor

Tensor: TypeAlias = MetaTensor
Number: TypeAlias = Any
Numbers: TypeAlias = Sequence[Any]
Int: TypeAlias = int
Ints: TypeAlias = Sequence[int]
Item: TypeAlias = Any
# A graph that is an attribute, as a function from its inputs to the list of its outputs.
Subgraph: TypeAlias = Callable[..., list[Any]]
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

MICROSOFT = "com.microsoft"


def only_element(value: object) -> Number:
    """The element of a tensor that must have just one."""
    count = as_shaped(value).numel()
    require(count == 1, "one number is needed, and the tensor has {}", count)
    return as_elements(value).items[0]


_READERS: dict[str, Callable[[Any], Any]] = {
    "Numbers": lambda value: as_elements(value).items,
    "Ints": lambda value: [int(item) for item in as_elements(value).items],
    "Number": only_element,
    "Int": lambda value: int(only_element(value)),
}
_CONVERTERS = {"Tensor": as_tensor, "Shaped": as_shaped, "Item": lambda value: value, **_READERS}


class OnnxOperator:
    """One operator, from the opset `since` on.

    `folds` says that it computes with `Elements`, so that small tensors of integers are worth reading for it.
    """

    def __init__(self, function: Callable[..., Any], since: int, folds: bool) -> None:
        self.function, self.since, self.folds = function, since, folds

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    @cached_property
    def _inputs(self) -> list[inspect.Parameter]:
        return [parameter for parameter in self._parameters.values() if parameter.kind <= parameter.VAR_POSITIONAL]

    def _input_at(self, position: int) -> inspect.Parameter | None:
        if position < len(self._inputs):
            return self._inputs[position]
        return self._inputs[-1] if self._inputs and self._inputs[-1].kind is inspect.Parameter.VAR_POSITIONAL else None

    def reads(self, position: int) -> bool:
        """Whether the elements of this input must be known."""
        parameter = self._input_at(position)
        return parameter is not None and _kind_of(parameter) in _READERS

    def apply(self, inputs: Sequence[Any], attributes: Mapping[str, Any], outputs: int) -> Sequence[Any]:
        """The results of a node. An attribute or an input that the function lacks is never passed over."""
        # Those of a sliding window, say, go on to the function that knows them.
        passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())
        if not passes_on and (stray := [name for name in attributes if name not in self._parameters]):
            raise UnsupportedOpError(f"the attribute {stray[0]} is not supported")
        arguments = []
        for position, value in enumerate(inputs):
            if (parameter := self._input_at(position)) is None:
                raise UnsupportedOpError(f"more than {position} inputs are not supported")
            is_omitted = value is None and parameter.default is not parameter.empty
            arguments.append(parameter.default if is_omitted else _CONVERTERS[_kind_of(parameter)](value))
        for parameter in self._inputs[len(inputs) :]:
            is_required = parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL
            if is_required and parameter.name not in attributes:
                raise ArgumentTypeError(f"the input {parameter.name} is missing")
        counted = {"outputs": outputs} if "outputs" in self._parameters else {}
        results = self.function(*arguments, **attributes, **counted)
        return results if type(results) is tuple else (results,)


def _kind_of(parameter: inspect.Parameter) -> str:
    kind: str = parameter.annotation.partition(" ")[0]
    return kind


# The latest version of each comes first.
OPERATORS: dict[tuple[str, str], list[OnnxOperator]] = {}


def op(*names: str, domain: str = "", since: int = 1, folds: bool = False) -> Callable[[FunctionT], FunctionT]:
    """Register a function under these names. It returns a tuple if the operator has several outputs."""

    def register(function: FunctionT) -> FunctionT:
        for name in names:
            versions = OPERATORS.setdefault((domain, name), [])
            versions.append(OnnxOperator(function, since, folds))
            versions.sort(key=lambda version: -version.since)
        return function

    return register


def supported(condition: object, what: str) -> None:
    """Leave a node undecided if it uses something that its function does not cover."""
    if not condition:
        raise UnsupportedOpError(f"{what} is not supported")
