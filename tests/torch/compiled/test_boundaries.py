"""Where regions begin and end, and what is said of code that stays eager."""

import builtins
import logging

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import metatensor as mt
from metatensor import torch_private
from metatensor.torch import fake_mode, function, train_step

pytestmark = pytest.mark.skipif(not torch_private.CAN_SCHEDULE, reason="this release is sized as eager")
ROWS, MIB = mt.spec("float32[1024, 256]@cuda"), 1 << 20


def peak_of(code):
    return mt.estimate_memory(function(code), ROWS).at()


def widened(between):
    """The wide tensor takes memory only if the graph breaks while it is held."""

    def code(x):
        wide = x.expand(8, -1, -1).sin()
        between(x)
        return wide.amax(0)

    return code


BREAKS = {
    "item": lambda x: x[0, 0].item(),
    "print": lambda x: print(end=""),
    "logger": lambda x: logging.getLogger("model").debug("unseen"),
    "disable": torch.compiler.disable(lambda x: None),
    "graph_break": lambda x: torch._dynamo.graph_break(),
}


@pytest.mark.parametrize("cause", BREAKS)
def test_a_break_makes_the_tensors_that_are_alive_real(cause):
    at = peak_of(torch.compile(widened(BREAKS[cause])))
    assert at.is_compiled and at.left_eager is None and at.peak == 10 * MIB


def test_a_tensor_that_is_not_read_after_a_break_stays_fused():
    def code(x):
        wide = x.expand(8, -1, -1).sin()
        largest = wide.amax(0)
        print(end="")
        return largest

    assert peak_of(torch.compile(code)).peak == 2 * MIB


def test_a_compiled_function_inside_another_is_part_of_its_region():
    assert peak_of(torch.compile(widened(torch.compile(torch.cos)))).peak == 2 * MIB


def test_a_break_in_a_function_is_one_at_its_end_too():
    def inner(x):
        print(end="")
        return x.expand(8, -1, -1).sin()

    assert peak_of(torch.compile(lambda x: inner(x).amax(0))).peak == 10 * MIB


def test_a_module_that_compiled_itself_is_scheduled():
    class Wide(nn.Module):
        forward = staticmethod(widened(lambda x: None))

    model = Wide()
    model.compile()
    assert mt.estimate_memory(model, ROWS).at().peak == 2 * MIB


def test_the_eager_backend_is_eager_and_another_is_said_to_be():
    code = widened(lambda x: None)
    plain, eager, other = map(peak_of, (code, *[torch.compile(code, backend=name) for name in ("eager", "aot_eager")]))
    assert plain.peak == eager.peak == other.peak == 10 * MIB
    assert eager.left_eager is None
    assert "the figure is eager's, because" in repr(other).splitlines()[0] and "aot_eager" in other.left_eager


def test_an_older_release_says_so_in_the_first_line(monkeypatch):
    monkeypatch.setattr(torch_private, "CAN_SCHEDULE", False)
    at = peak_of(torch.compile(widened(lambda x: None)))
    assert at.peak == 10 * MIB and "eager's, because scheduling compiled code needs" in repr(at).splitlines()[0]


def test_operators_that_compile_for_themselves_are_no_compiled_code():
    at = peak_of(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    assert at.left_eager is None and not at.is_compiled


def test_a_region_whose_sizes_follow_from_values_stays_eager_beside_the_others():
    at = peak_of(torch.compile(lambda x: widened(lambda x: None)(x)[x[:, 0] > 0].exp()))
    assert at.left_eager.startswith("the figure is in part eager's, because values decide")


@pytest.mark.parametrize("between", [lambda x: None, BREAKS["print"]], ids=["whole", "broken"])
def test_a_checkpoint_in_compiled_code_computes_its_product_again(between):
    def block(x):
        between(x)
        return (x @ x.T).sin()

    compiled = torch.compile(lambda x: checkpoint(block, x, use_reentrant=False).sum())
    at = peak_of(lambda x: torch.autograd.grad(compiled(x.requires_grad_()), x))
    assert at.left_eager is None and at.flops == 4 * 2 * 1024 * 1024 * 256


def test_a_checkpoint_around_compiled_blocks_frees_what_each_computes_again():
    block = torch.compile(lambda x: (x @ x.T).sin() @ x)

    def peak_with(blocks):
        def code(x):
            y = x.requires_grad_()
            for _ in range(blocks):
                y = checkpoint(block, y, use_reentrant=False)
            return torch.autograd.grad(y.sum(), x)

        return peak_of(code).peak

    # Each further block adds its input, and not its product of 4 MiB.
    assert peak_with(5) - peak_with(3) == 2 * MIB


def test_equal_blocks_are_scheduled_once_and_work_under_fsdp(monkeypatch):
    from metatensor.torch.compiled import replacement

    requests, schedule_of = [], replacement.schedule_of
    monkeypatch.setattr(replacement, "schedule_of", lambda region: requests.append(repr(region)) or schedule_of(region))
    with fake_mode():
        model = nn.Sequential(*[nn.Linear(256, 256, bias=False) for _ in range(5)]).cuda()
    at = mt.estimate_memory(train_step(model, compile=True, world_size=2), ROWS).at()
    # The first block's input needs no gradient, and the loss is a region too.
    assert at.left_eager is None and (len(requests), len(set(requests))) == (12, 3)


def test_an_error_that_only_compiled_code_has_is_said_and_leaves_no_patch():
    before = (
        builtins.print,
        torch.compiler.is_compiling,
        torch.autograd.Function.apply,
        torch.is_autocast_cache_enabled(),
    )

    def fails_when_compiled(x):
        assert not torch.compiler.is_compiling()
        return x.sin()

    assert "AssertionError" in peak_of(torch.compile(fails_when_compiled)).left_eager
    after = (
        builtins.print,
        torch.compiler.is_compiling,
        torch.autograd.Function.apply,
        torch.is_autocast_cache_enabled(),
    )
    assert after == before and torch_private.saved_tensor_hooks() is None


def test_the_formula_says_that_it_is_eagers_and_the_largest_size_is_the_compiled_one():
    memory = mt.estimate_memory(function(torch.compile(widened(lambda x: None))), mt.spec("float32[n, 256]@cuda"))
    assert "the formula is eager's" in repr(memory)
    assert memory.largest("n", 2 * MIB) == 1024
    assert memory.formula_at({"n": 1024}) == str(2 * MIB)


def test_a_trace_of_compiled_code_still_runs_its_own_operators():
    code, x = widened(lambda x: None), torch.randn(4, 4)
    program = mt.trace(function(torch.compile(code)), mt.spec("float32[4, 4]"))
    torch.testing.assert_close(program.run(x, executor="torch"), code(x))
