"""What is declared beside the rules."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import metatensor as mt
from metatensor.analysis.memory.flops import flops
from metatensor.core.devices import as_device
from metatensor.core.registry import all_operators, operator
from metatensor.core.schema import schema_of
from metatensor.core.traits import Lookup
from metatensor.rules import fresh
from metatensor.torch import function

pytestmark = pytest.mark.filterwarnings("ignore")


def counted(call, *inputs):
    return sum(flops(node.call) for node in mt.trace(call, *inputs).nodes)


def test_traits_name_only_parameters_that_their_rules_have():
    for each in all_operators(installed=False):
        read = set(each.promotion.operands if each.promotion else ()) | set(each.foreach_parameters)
        for trait in filter(None, (each.flops, each.indexing)):
            read |= schema_of(trait).parameters.keys() - schema_of(trait).defaults.keys()
        assert read <= {*each.schema.parameters, "result"}, each


def with_gradient(call):
    def step(x, weight):
        return torch.autograd.grad(call(x.requires_grad_(), weight.requires_grad_()).sum(), [x, weight])

    return step


@pytest.mark.parametrize(
    "call, shapes",
    [
        (torch.mm, [(3, 4), (4, 5)]),
        (torch.addmm, [(5,), (3, 4), (4, 5)]),
        (torch.bmm, [(2, 3, 4), (2, 4, 5)]),
        (torch.baddbmm, [(5,), (2, 3, 4), (2, 4, 5)]),
        (lambda x, weight: F.conv2d(x, weight, stride=2, groups=2), [(2, 4, 9, 9), (6, 2, 3, 3)]),
        (with_gradient(F.conv1d), [(2, 4, 9), (6, 4, 3)]),
        (with_gradient(lambda x, weight: F.conv_transpose2d(x, weight, stride=2)), [(2, 4, 5, 5), (4, 3, 2, 2)]),
    ],
)
def test_flops_are_those_that_pytorch_counts(call, shapes):
    with FlopCounterMode(display=False) as counter:
        call(*map(torch.rand, shapes))
    assert counted(function(call), *map(mt.empty, shapes)) == counter.get_total_flops() > 0


def test_a_fused_encoder_layer_counts_as_much_as_its_parts():
    layer, x = torch.nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), torch.rand(3, 5, 16)
    with FlopCounterMode(display=False) as counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        layer(x)
    with torch.no_grad():
        (fused,) = mt.trace(layer.eval(), mt.empty(3, 5, 16)).nodes
    assert flops(fused.call) == counter.get_total_flops()


@pytest.mark.parametrize("name", ["addmm_", "addmm.out"])
def test_derived_forms_inherit_traits(name):
    assert operator(name).is_product
    assert operator(name).flops is operator("addmm").flops


def test_a_plug_in_declares_flops_by_the_names_of_its_parameters(own_rules):
    @mt.rule("gram", out=True, flops=lambda input, passes, result: 2 * passes * result.numel * input.shape[1])
    def gram(input, passes=3):
        return fresh(input, (input.shape[0], input.shape[0]))

    n = mt.Dim("n")
    assert counted(mt.ops.gram, mt.empty((n, 4))) is 24 * n * n
    assert counted(lambda x, out: mt.ops.gram(x, 1, out=out), mt.empty(5, 4), mt.empty(5, 5)) == 200


def test_check_bounds_the_indices_that_a_plug_in_declares(own_rules):
    @mt.rule("pick_rows", indexing=lambda table: [Lookup("rows", table.shape[0])])
    def pick_rows(rows, table):
        return fresh(table, (*rows.shape, table.shape[1]))

    report = mt.check(lambda x: mt.ops.pick_rows(mt.arange(x.shape[0]), mt.empty(10, 2)), mt.spec("float32[n]"))
    assert (report.holds(n=10), report.holds(n=11)) == (True, False)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, index: torch.gather(x, 0, index, out=x),
        lambda x, index: torch.index_select(x, 0, index, out=x),
        lambda x, index: torch.scatter(x, 0, index, x.clone(), out=x),
        lambda x, index: torch.scatter(x.clone(), 0, index, x, out=x),
        lambda x, index: torch.index_add(x, 0, index, x.clone(), out=x),
        lambda x, index: x.index_copy_(0, index, x),
        lambda x, index: x.index_put_((index,), x),
        lambda x, index: torch.index_select(x, 0, index, out=x.new_empty(1).expand(7)),
        lambda x, index: torch.add(x, x, out=x),
    ],
)
def test_a_target_may_be_an_input_where_eager_allows_it(call):
    def is_refused(run):
        try:
            run(torch.rand(4), torch.arange(4))
        except RuntimeError:
            return True
        return False

    assert is_refused(lambda *inputs: mt.trace(function(call), *inputs)) == is_refused(call)


@pytest.mark.parametrize("name", ["int64", "long", torch.int64])
def test_a_rule_may_name_a_dtype_as_a_spec_does(name):
    model = mt.Layout((2,), (1,), "float32", as_device("cpu"))
    made = fresh(model, (3, 1237), name)
    assert made.nbytes == torch.empty(3, 1237, dtype=torch.int64).nbytes
    assert made is fresh(model, (3, 1237), "int64")
