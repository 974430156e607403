"""`torch.cond`, `torch.while_loop` and `flex_attention`, against eager."""

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import metatensor as mt
from metatensor.torch import function
from tests.memory_oracle import real_peak

pytestmark = pytest.mark.filterwarnings("ignore")
VECTOR, HEADS = mt.spec("float32[n]"), mt.spec("float32[batch, 4, seq, 8]")


@pytest.fixture
def uncaptured():
    """Eager gives the same values without Dynamo, and many times faster."""
    with torch.compiler.set_stance("force_eager"):
        yield


def saved(report, tmp_path):
    report.all_paths().save(tmp_path / "saved.mtp")
    return mt.load(tmp_path / "saved.mtp")


def assert_close(got, expected):
    for own, other in zip(got, expected, strict=True):
        torch.testing.assert_close(torch.as_tensor(own), other, atol=1e-4, rtol=1e-4)


def test_cond_gives_what_only_the_other_side_reads_a_gradient_of_zeros(tmp_path):
    def gradients(x, first, second):
        first, second = first.requires_grad_(), second.requires_grad_()
        y = torch.cond(x.sum() > 0, lambda x: (x * first).sin(), lambda x: x + second, (x,))
        return torch.autograd.grad(y.sum(), (first, second))

    report = mt.check(function(gradients), VECTOR, VECTOR, VECTOR)
    assert report.ok and not report.constraints
    program = saved(report, tmp_path)
    x, first, second = torch.rand(3, 5)
    assert_close(program.run(x, first, second), (x * (x * first).cos(), torch.zeros(5)))
    assert_close(program.run(-x, first, second), (torch.zeros(5), torch.ones(5)))


def branching(other):
    return lambda x: torch.cond(x.sum() > 0, lambda x: x + 1, other, (x,))


def looping(body):
    return lambda x: torch.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, body(x)), (torch.tensor(0), x))


REFUSED = {
    "another dtype": branching(lambda x: x.double()),
    "another rank": branching(lambda x: x.sum()),
    "an alias": branching(lambda x: x),
    "a write": branching(lambda x: x.add_(1) + 1),
    "a growing carry": looping(lambda x: torch.cat([x, x])),
    "a transposed carry": looping(lambda x: x.T + 1),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_eager_refuses_is_a_fault(name):
    with pytest.raises(RuntimeError):
        REFUSED[name](torch.ones(3, 3))
    assert mt.check(function(REFUSED[name]), mt.empty(3, 3)).verdict == "fault"


def test_a_counted_loop_is_saved_whole(tmp_path, uncaptured):
    loop = looping(torch.sin)
    report, x = mt.check(function(loop), VECTOR), torch.rand(7)
    assert report.ok and not report.constraints
    assert_close(saved(report, tmp_path).run(x), loop(x))


def test_a_loop_on_values_is_decided_and_runs_as_long_as_eager(uncaptured):
    def halve(x):
        return torch.while_loop(lambda count, x: x.sum() > 1, lambda count, x: (count + 1, x / 2), (torch.tensor(0), x))

    report, x = mt.check(function(halve), VECTOR), torch.full((5,), 100.0)
    assert report.ok and not report.constraints
    assert_close(report.program.run(x), halve(x))
    assert mt.estimate_memory(function(halve), VECTOR).at(n=10**6).total() == pytest.approx(12e6, rel=0.01)


def test_other_operators_that_take_functions_are_undecided_by_name():
    from torch._higher_order_ops import scan

    report = mt.check(function(lambda x: scan(lambda sum, x: (sum + x, sum * x), x.sum(), x)), VECTOR)
    assert report.verdict == "undecided" and "scan takes functions" in str(report)


class Attention(nn.Module):
    def __init__(self, attend=flex_attention):
        super().__init__()
        self.register_buffer("slopes", torch.rand(4))
        self.attend = attend

    def forward(self, x):
        length = x.shape[2]
        mask = create_block_mask(lambda b, h, q, k: q > k, None, None, length, length, device=x.device)

        def alibi(score, b, h, q, k):
            return score + self.slopes[h] * (k - q)

        result, more = self.attend(x, x[:, :2], x[:, 2:], alibi, mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return result, more.lse


def test_flex_attention_has_eagers_values_and_peak(tmp_path, uncaptured):
    model, x = Attention(), torch.randn(3, 4, 200, 8)
    report = mt.check(model, HEADS)
    assert report.ok and not report.constraints
    assert_close(saved(report, tmp_path).run(x), model(x))
    assert mt.estimate_memory(model, HEADS).at(batch=3, seq=200).total() == pytest.approx(real_peak(model, x), rel=0.02)


def test_a_mask_for_one_length_is_a_constraint():
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 16, 16, device="cpu")
    report = mt.check(function(lambda x: flex_attention(x, x, x, block_mask=mask)), HEADS)
    assert report.holds(batch=2, seq=16) and report.holds(batch=2, seq=17) is False


@pytest.mark.filterwarnings("always")
def test_compiled_flex_attention_holds_no_scores_and_has_the_gradients_of_plain_attention(tmp_path):
    compiled = torch.compile(flex_attention)

    def gradients(attend, x, bias):
        x, bias = x.requires_grad_(), bias.requires_grad_()
        return torch.autograd.grad(attend(x, bias).square().sum(), (x, bias))

    def flexible(x, bias):
        return compiled(x, x, x.sin(), lambda score, b, h, q, k: score * bias[h])

    def plain(x, bias):
        return (x @ x.mT * 8**-0.5 * bias[:, None, None]).softmax(-1) @ x.sin()

    step = function(lambda x, bias: gradients(flexible, x, bias))
    specs = mt.spec("float32[batch, 4, seq, 8]@cuda"), mt.spec("float32[4]@cuda")
    report, inputs = mt.check(step, *specs), (torch.randn(2, 4, 5, 8), torch.rand(4))
    assert report.ok and not report.warnings
    program = saved(report, tmp_path)
    assert_close(program.run(*inputs), gradients(plain, *inputs))
    for memory in mt.estimate_memory(step, *specs), mt.estimate_memory(program):
        assert memory.at(batch=1, seq=2**16).total() < 2**30
