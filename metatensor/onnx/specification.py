"""What the standard says of an operator: which nodes are valid, and for some a definition by other operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from ..core.dtypes import DType
from ..runtime.errors import ArgumentError, ArgumentTypeError, DTypeError
from ..tensor.tensor import MetaTensor
from .dtypes import code_of
from .elements import Elements

_VARIADIC = OpSchema.FormalParameterOption.Variadic
# The Python types of the attributes that are numbers or text, by the name of their type.
_ATTRIBUTE_TYPES: dict[str, Any] = {"INT": int, "FLOAT": float, "STRING": str}


@cache
def schema_of(domain: str, name: str, opset: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(name, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def input_names(schema: OpSchema | None, count: int) -> list[str]:
    """What the specification calls the first inputs."""
    formal = [] if schema is None else [parameter.name for parameter in schema.inputs if parameter.option != _VARIADIC]
    return [formal[position] if position < len(formal) else f"input {position}" for position in range(count)]


def require_valid(schema: OpSchema, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> None:
    """Refuse a node that runtimes refuse to load."""
    kinds: Any = tuple([getattr(item, "dtype", None) for item in inputs])
    types: Any = tuple([(name, type(item)) for name, item in attributes.items()])
    _require_types(schema, kinds, types)


@cache
def _require_types(
    schema: OpSchema, kinds: tuple[DType | None, ...], attributes: tuple[tuple[str, type[Any]], ...]
) -> None:
    if not schema.min_input <= len(kinds) <= schema.max_input:
        raise ArgumentTypeError(f"{len(kinds)} inputs are too {'few' if len(kinds) < schema.min_input else 'many'}")
    bound: dict[str, DType] = {}
    formal = schema.inputs
    for position, kind in enumerate(kinds):
        parameter = formal[min(position, len(formal) - 1)]
        if kind is None:
            continue
        if f"tensor({code_of(kind).name.lower()})" not in parameter.types:
            raise DTypeError(f"{parameter.name} cannot be a tensor of {kind}")
        if parameter.is_homogeneous and bound.setdefault(parameter.type_str, kind) is not kind:
            raise DTypeError(f"the operands must have one dtype, but have {bound[parameter.type_str]} and {kind}")
    given = dict(attributes)
    for name, attribute in schema.attributes.items():
        if attribute.required and name not in given:
            raise ArgumentError(f"the attribute {name} is missing")
        kind_name = str(attribute.type).rpartition(".")[2]
        expected = _ATTRIBUTE_TYPES.get(kind_name, (list, tuple) if kind_name[:-1] in _ATTRIBUTE_TYPES else object)
        if name in given and not issubclass(given[name], expected):
            raise ArgumentError(f"the attribute {name} must be of the type {kind_name}")


def definition_of(
    schema: OpSchema, opset: int, types: Sequence[bytes], outputs: Sequence[bool], attributes: Mapping[str, Any]
) -> ir.Function | None:
    """The function that defines an operator for such a node, if there is one. `outputs` says which are wanted."""
    functions: Any = schema
    if functions.has_context_dependent_function:
        node = onnx.helper.make_node(
            schema.name,
            [f"input{position}" if given else "" for position, given in enumerate(types)],
            [f"output{position}" if is_wanted else "" for position, is_wanted in enumerate(outputs)],
            domain=schema.domain,
            **attributes,
        )
        version = _nearest(functions.context_dependent_function_opset_versions, opset)
        data = functions.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
    elif functions.has_function:
        data = functions.get_function_with_opset_version(_nearest(functions.function_opset_versions, opset))
    else:
        return None
    proto = onnx.FunctionProto.FromString(data)
    defaults = [attribute.default_value for attribute in schema.attributes.values()]
    proto.attribute_proto.extend(default for default in defaults if default.type)
    del proto.attribute[:]
    # It may list outputs that this node does not want and that it does not compute.
    made = {name for step in proto.node for name in step.output}
    for name in [name for name in proto.output if name not in made]:
        proto.node.append(onnx.helper.make_node("Optional", [], [name]))
    return ir.serde.deserialize_function(proto) if proto.node else None


def _nearest(versions: Sequence[int], opset: int) -> int:
    """The latest version up to the opset. A definition may be younger than its operator, and is as right."""
    return max([version for version in versions if version <= opset], default=min(versions))


def type_of(value: object) -> bytes:
    """A tensor's `TypeProto`, serialised. Anything else gives no bytes."""
    if not isinstance(value, MetaTensor | Elements):
        return b""
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return bytes(onnx.helper.make_tensor_type_proto(code_of(value.dtype), shape).SerializeToString())
