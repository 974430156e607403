"""Reading scratch off a graph."""

import pytest
import torch

import metatensor as mt
from metatensor.core.registry import operator
from metatensor.core.schema import schema_of
from metatensor.hardware.scratch import scratch_of
from metatensor.hardware.scratch.registry import MODELS
from metatensor.rules import fresh, like, scratch
from metatensor.symbolic import substitute
from metatensor.torch import function
from tests.memory_oracle import real_peak

pytestmark = pytest.mark.filterwarnings("ignore")


def last_scratch(program, **layouts_at):
    return scratch_of(program._graph, layouts_at).nbytes[program.nodes[-1].call]


def test_models_name_operators_and_parameters_that_exist():
    for name, model in MODELS.items():
        assert operator(name).base is None, name
        assert schema_of(model).parameters.keys() <= {*operator(name).schema.parameters, "result", "decided"}, name


@pytest.mark.parametrize(
    "call",
    [
        lambda x, y: x + y,
        lambda x, y: x < y,
        lambda x, y: x.add_(y),
        lambda x, y: torch.add(x, y, out=x),
        lambda x, y: torch._foreach_add_([x], [y]),
        lambda x, y: torch._foreach_addcmul([x], [x], [y], [2.0]),
        lambda x, y: torch.div(x, y, rounding_mode="floor"),
        lambda x, y: y.sin(),
        lambda x, y: y.sum(),
    ],
)
def test_casts_take_what_they_take_in_eager_in_every_form(call):
    inputs = torch.rand(256, 256), torch.ones(256, 256, dtype=torch.int16)
    estimate = mt.estimate_memory(function(call), mt.spec("float32[n, 256]"), mt.spec("int16[n, 256]"))
    assert estimate.at(n=256).peak == pytest.approx(real_peak(call, *inputs), rel=0.01)


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.mT, lambda x: x[..., ::2], lambda x: x[::2], lambda x: x[0].T]
)
def test_a_triangle_copies_the_batches_that_eager_copies(view):
    def call(x):
        return view(x).tril()

    estimate = mt.estimate_memory(function(call), mt.spec("float32[4, n, 100]"))
    assert estimate.at(n=100).peak == real_peak(call, torch.ones(4, 100, 100))


def test_a_gpu_casts_as_it_reads():
    x, y = mt.empty(8, device="cuda"), mt.empty(8, dtype="int16", device="cuda")
    assert last_scratch(mt.trace(lambda x, y: x + y, x, y)) == 0


def softmax_with_gaps(x):
    return x[:, : x.shape[1] // 2].softmax(1)


@pytest.mark.parametrize("n", [1, 2, 5])
def test_a_copy_is_spared_at_the_sizes_at_which_eager_spares_it(n):
    estimate = mt.estimate_memory(function(softmax_with_gaps), mt.spec("float32[n, 4096]"))
    assert estimate.at(n=n).peak == real_peak(softmax_with_gaps, torch.rand(n, 4096))


def test_layout_choices_are_returned_and_can_be_settled():
    program = mt.trace(function(softmax_with_gaps), mt.spec("float32[n, 16]"))
    (choice,) = scratch_of(program._graph).layout_choices
    assert [substitute(choice, {"n": n}) for n in (1, 2)] == [False, True]
    assert choice in program.layout_choices
    assert last_scratch(program) is last_scratch(program, n=2) is 32 * mt.Dim("n")
    assert last_scratch(program, n=1) == 0


def test_models_know_the_graphs_conditions():
    def step(x):
        return softmax_with_gaps(x) if x.shape[0] > 1 else x

    assert scratch_of(mt.trace(function(step), mt.spec("float32[n, 16]"))._graph).layout_choices == []


def test_a_plug_ins_declarations_add_up(own_rules):
    @mt.rule("padded", inplace=True)
    def padded(input):
        scratch(input, 5)
        scratch(7)
        return like(input)

    for call in mt.ops.padded, mt.ops.padded_:
        assert last_scratch(mt.trace(call, mt.empty(10))) == 52


def test_a_plug_in_does_not_get_the_model_of_the_rule_that_it_replaces(own_rules):
    assert last_scratch(mt.trace(mt.ops.median.default, mt.empty(10))) == 40
    mt.rule("median")(lambda values: fresh(values, ()))
    assert last_scratch(mt.trace(mt.ops.median.default, mt.empty(10))) == 0


def test_a_file_holds_each_calls_scratch(tmp_path):
    program = mt.trace(function(softmax_with_gaps), mt.spec("float32[n, 16]"))
    program.save(tmp_path / "program.mt")
    loaded = mt.load(tmp_path / "program.mt")
    assert [node.call.scratch for node in program.nodes] == [None, None]
    assert [node.call.scratch for node in loaded.nodes] == [0, 32 * mt.Dim("n")]
    assert loaded.layout_choices == program.layout_choices
