"""Operators' schemas, arguments by name, and the choice of overloads."""

from collections.abc import Sequence
from functools import partial
from typing import Optional

import pytest
import torch

import metatensor as mt
from metatensor.core.dtypes import DType
from metatensor.core.registry import all_operators, operator
from metatensor.core.schema import Schema, Takes
from metatensor.rules import fresh, like
from metatensor.torch import function

Picture = mt.Layout


def only_node(call, *inputs):
    (node,) = mt.trace(call, *inputs).nodes
    return node


@pytest.mark.parametrize(
    "hint, takes",
    [
        (mt.Layout, Takes.TENSOR),
        ("Picture", Takes.TENSOR),
        ("Picture | None", Takes.TENSOR | Takes.NONE),
        (Optional["Picture"], Takes.TENSOR | Takes.NONE),
        (Sequence[mt.Layout | None], Takes.TENSOR_LIST),
        (tuple[int, ...] | int, Takes.LIST | Takes.INTEGER),
        (bool, Takes.BOOL),
        (DType, Takes.DTYPE),
        (str, Takes.STRING),
        (torch.Tensor, Takes.ANYTHING),
        ("NotImportedLayout", Takes.ANYTHING),
        ("no expression", Takes.ANYTHING),
    ],
)
def test_what_a_parameter_takes_follows_from_its_resolved_hint(hint, takes):
    def rule(first, second: int, third):
        pass

    rule.__annotations__["first"] = hint
    assert Schema(rule).takes == {"first": takes, "second": Takes.INTEGER, "third": Takes.ANYTHING}


def test_a_partial_rule_has_the_hints_of_its_function():
    def rule(count: int, input: "Picture"):
        pass

    assert Schema(partial(rule, 2)).takes == {"input": Takes.TENSOR}


def test_the_hints_of_built_in_rules_all_resolve():
    for each in all_operators(installed=False):
        for name, takes in each.schema.takes.items():
            if takes == Takes.ANYTHING:
                assert each.schema.parameters[name].annotation == "Any", (each, name)


def test_arguments_are_read_by_name_with_defaults():
    call = only_node(lambda x: mt.ops.topk(x, 2, largest=False), mt.empty(3, 4)).call
    assert [call.argument(name) for name in ("k", "dim", "largest", "sorted")] == [2, -1, False, True]
    assert call.argument("input").shape == (3, 4)
    with pytest.raises(KeyError, match="axis"):
        call.argument("axis")


def test_a_nodes_arguments_hold_its_own_tensors():
    def joined(x, y, out):
        return torch.cat([x, y], out=out)

    node = only_node(function(joined), mt.empty(2), mt.empty(2), mt.empty(4))
    x, y, out = node.inputs
    assert node.arguments == {"tensors": [x, y], "dim": 0, "out": out}


def test_a_torch_library_operator_has_the_names_that_it_was_defined_with():
    @torch.library.custom_op("tests::scaled", mutates_args=())
    def scaled(picture: torch.Tensor, factor: float) -> torch.Tensor:
        return picture * factor

    scaled.register_fake(lambda picture, factor: torch.empty_like(picture))
    assert only_node(function(lambda x: scaled(x, 2.0)), mt.empty(3)).call.argument("factor") == 2.0


@pytest.mark.parametrize(
    "call, chosen",
    [
        (lambda x: mt.ops.add(x, x), "add.Tensor"),
        (lambda x: mt.ops.add(x, 2), "add.Scalar"),
        (lambda x: mt.ops.pow(2, x), "pow.Scalar"),
        (lambda x: mt.ops.pow(x, 2), "pow.Tensor_Scalar"),
        (lambda x: mt.ops.max(x, x.ndim - 1), "max.dim"),
        (lambda x: mt.ops.squeeze(x, 0), "squeeze.dim"),
        (lambda x: mt.ops.squeeze(x, [0]), "squeeze.dims"),
        (lambda x: mt.ops.view(x, [12]), "view"),
        (lambda x: mt.ops.view(x, "int32"), "view.dtype"),
        (lambda x: mt.ops.clamp(x, max=x), "clamp.Tensor"),
        (lambda x: mt.ops.div(x, x, rounding_mode="floor"), "div.Tensor_mode"),
        (lambda x: mt.ops.sin(x, out=x), "sin.out"),
    ],
)
def test_overloads_are_chosen_by_what_their_parameters_take(call, chosen):
    assert only_node(call, mt.empty(3, 4)).call.operator is operator(chosen)


def test_arguments_that_fit_no_overload_are_refused():
    with pytest.raises(TypeError, match="fit none of: mm, mm\\.dtype, mm\\.out"):
        mt.ops.mm(mt.empty(3, 3), 2)


def test_a_plug_in_is_called_whatever_its_hints_are(own_rules):
    mt.rule("bare")(lambda input, rows: fresh(input, [rows]))

    @mt.rule("aliased")
    def aliased(input: "Picture", other: "OnlyForTypeCheckers", dtype: DType):  # noqa: F821
        return like(other, dtype)

    x = mt.empty(3, 4)
    assert mt.ops.bare(x, rows=5).shape == (5,)
    assert mt.ops.aliased(x, x, "int8").dtype.itemsize == 1
