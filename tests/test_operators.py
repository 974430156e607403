"""The mechanisms that all rules share."""

import json

import pytest
import sympy
import torch

import metatensor as mt
from metatensor.core.registry import all_operators
from metatensor.torch import function

pytestmark = pytest.mark.filterwarnings("ignore")


def test_what_other_engines_got_wrong():
    def normalised(x):
        return torch.nn.functional.batch_norm(x, None, None, training=True)

    assert mt.trace(function(normalised), mt.empty((2, 4, 3), stride=(12, 1, 4))).outputs.stride() == (12, 3, 1)
    assert mt.functional.max_pool2d(mt.empty(1, 12, 12), 1, 2, ceil_mode=True).shape == (1, 6, 6)
    with pytest.raises(mt.ShapeError, match="3 filters do not split into 6 groups"):
        mt.functional.conv1d(mt.empty(2, 12, 30), mt.empty(3, 2, 3), groups=6)
    with pytest.raises(mt.ShapeError):
        mt.empty(1).copy_(mt.empty(2, 1, 2, 1))


@pytest.mark.parametrize("frontend", [function, lambda plain: plain])
def test_a_slice_needs_no_constraint(frontend):
    program = mt.trace(frontend(lambda x: x[:, :5]), mt.spec("float32[4, n]"))
    assert sympy.sympify(program.outputs.shape) == (4, sympy.Min(sympy.sympify(mt.Dim("n")), 5))
    assert program.constraints == []


def test_a_size_from_item_survives_a_reshape():
    program = mt.trace(
        function(lambda x: torch.zeros(x.item(), 4, 20).transpose(1, 2).reshape(-1, 80)), mt.spec("int64[]")
    )
    assert str(program.outputs.shape) == "(u0, 80)"
    assert [program.run(torch.tensor(count)).shape for count in (0, 3)] == [(0, 80), (3, 80)]


def test_devices_mix_only_through_cpu_scalars_and_indices():
    on_gpu = mt.empty((3, 4), device="cuda")
    assert (on_gpu + mt.empty(())).device == on_gpu[mt.arange(2)].device == "cuda"
    with pytest.raises(mt.DeviceError):
        on_gpu + mt.empty(4)
    with pytest.raises(mt.DeviceError):
        mt.empty(3, 4)[mt.arange(2, device="cuda")]


def test_operators_are_chosen_by_name_and_arguments():
    x = mt.spec("float32[n, 4]")
    assert repr(mt.ops.addmm(mt.empty(2), x, mt.empty(4, 2))) == "MetaTensor(float32[n, 2])"
    assert mt.ops.sum(x, [1], dtype="float64").dtype == "float64"
    assert mt.ops.max(x, 1)[1].dtype == mt.ops.argmax.default(x).dtype == "int64"
    with pytest.raises(mt.UnsupportedOpError, match="no_such_operator"):
        mt.ops.no_such_operator(x)


@pytest.mark.parametrize("number", [3, 2.5, True])
def test_copy_takes_a_number(number):
    def code(x):
        return x.clone().copy_(number)

    x = torch.zeros(2, 3, dtype=torch.int32)
    assert mt.trace(function(code), mt.spec("int32[n, 3]")).run(x).tolist() == code(x).tolist()


def test_a_custom_operator_uses_its_registered_fake():
    @torch.library.custom_op("tests::double_rows", mutates_args=())
    def double_rows(x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x, x])

    double_rows.register_fake(lambda x: x.new_empty(2 * x.shape[0], x.shape[1]))
    program, x = mt.trace(function(lambda x: double_rows(x) + 1), mt.spec("float32[n, 3]")), torch.rand(2, 3)
    assert str(program.outputs.shape) == "(2*n, 3)"
    assert torch.equal(program.run(x, executor="torch"), double_rows(x) + 1)
    with pytest.raises(mt.RunError, match="no kernel for: tests::double_rows"):
        program.run(x)


def test_a_custom_operator_has_the_flops_and_the_scratch_of_its_python_code():
    @torch.library.custom_op("tests::cubed", mutates_args=())
    def cubed(x: torch.Tensor) -> torch.Tensor:
        return x @ x @ x

    cubed.register_fake(lambda x: torch.empty_like(x))
    at = mt.estimate_memory(function(lambda x: cubed(x)), mt.spec("float32[64, 64]@cuda")).at()
    # The input, the first product and the result.
    assert (at.flops, at.peak) == (2 * 2 * 64**3, 3 * 4 * 64**2)


def test_a_fake_that_mixes_dtypes_is_a_fault_only_if_the_operator_does():
    @torch.library.custom_op("tests::product", mutates_args=())
    def product(x: torch.Tensor, weight: torch.Tensor, casts: bool) -> torch.Tensor:
        return x @ (weight.to(x.dtype) if casts else weight)

    product.register_fake(lambda x, weight, casts: x @ weight)
    operands = mt.spec("bfloat16[n, 3]"), mt.spec("float32[3, 5]")
    result = mt.trace(function(lambda x, weight: product(x, weight, True)), *operands).outputs
    real = product(torch.ones(2, 3).bfloat16(), torch.ones(3, 5), True)
    assert (str(result.shape), f"torch.{result.dtype}") == ("(n, 5)", str(real.dtype))
    with pytest.raises(mt.DTypeError):
        mt.trace(function(lambda x, weight: product(x, weight, False)), *operands)


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_a_custom_operator_uses_its_meta_kernel(device):
    library, name = torch.library.Library("tests", "FRAGMENT"), f"widen_on_{device[:3]}"
    library.define(f"{name}(Tensor x) -> Tensor")
    library.impl(name, lambda x: torch.empty(x.shape[0], 7, device="meta"), "Meta")
    program = mt.trace(function(lambda x: getattr(torch.ops.tests, name)(x)), mt.spec(f"float32[n, 3]@{device}"))
    assert (str(program.outputs.shape), program.outputs.device) == ("(n, 7)", device)


def test_an_unknown_operator_is_undecided_and_says_how_to_add_it():
    library = torch.library.Library("tests", "FRAGMENT")
    library.define("mystery(Tensor x) -> Tensor")
    report = mt.check(function(lambda x: torch.ops.tests.mystery(x)), mt.spec("float32[n]"))
    assert (report.verdict, report.holds(n=2)) == ("undecided", None)
    assert '@metatensor.rule("tests::mystery")' in str(report)


def test_ops_lists_every_rule_with_its_executors(cli):
    listed = {row["name"]: row["executors"] for row in json.loads(cli("ops", "--json").stdout)}
    assert listed.keys() == {each.name for each in all_operators()}
    assert listed["add.Tensor"] == listed["view"] == ["numpy", "torch"]
