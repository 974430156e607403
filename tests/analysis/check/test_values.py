"""Values read from tensors: in verdicts, in peaks and in runs."""

import math
import pickle

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn

import metatensor as mt
import metatensor.numpy
from metatensor.torch import function
from tests.memory_oracle import real_peak

pytestmark = pytest.mark.filterwarnings("ignore")
VECTOR, ROWS = mt.spec("f32[n]"), mt.spec("f32[n, 8]")


class Experts(nn.Module):
    def __init__(self, is_right=True):
        super().__init__()
        self.gate, self.is_right = nn.Linear(8, 4), is_right
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        weights, chosen = self.gate(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)
            if rows.numel() == 0:
                continue
            out[rows] += expert(x[rows]) * (weights[rows, slots, None] if self.is_right else weights[rows, slots])
        return out


def test_a_requirement_that_nearly_no_routing_meets_is_a_fault():
    model = Experts(is_right=False)
    with pytest.raises(RuntimeError):
        model(torch.randn(50, 8))
    report = mt.check(model, ROWS)
    assert report.verdict == "fault" and "out[rows] +=" in str(report.errors[0])
    assert report.holds(n=50) is not True


def test_independent_branches_on_counts_add_paths_and_all_of_them_run():
    model = Experts()
    report = mt.check(model, ROWS)
    assert report.ok and report.path_count < 16
    for x in torch.randn(1, 8), torch.randn(2, 8), torch.randn(30, 8):
        np.testing.assert_allclose(report.program.run(x), model(x).detach(), atol=1e-5)


def halves(x):
    return torch.cat([x[x > 0], x[~(x > 0)]]) + x


def marked_rows(x):
    return x[x == x.amax(1, keepdim=True)].view(x.shape[0])


def top_of_kept(x):
    kept = x[x > 0]
    return kept.topk(min(5, kept.numel())).values


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x[x > 0] + (2 * x)[x > 0],
        lambda x: halves(x.flatten()),
        marked_rows,
        top_of_kept,
        lambda x: x[: x[:, 0].argmax()].sum(0),
        lambda x: x[int(x[:, 0].argmax()) :] * float(x.mean()),
        lambda x: x[x[:, 0].argmin(), x[0].argmax()],
        lambda x: x.new_ones(int((x > 0).sum()) + 1),
        lambda x: x * 2 if x.sum() else x,
    ],
)
def test_what_all_values_allow_is_ok_and_runs_as_eager_does(model):
    report = mt.check(function(model), ROWS)
    assert report.ok, report
    for rows in 1, 3, 20:
        x = torch.randn(rows, 8)
        np.testing.assert_allclose(report.program.run(x), model(x), atol=1e-5)


def test_a_read_value_stays_general_in_a_saved_program():
    def model(x, lengths):
        return x[:, : lengths.max()] * int(lengths.min())

    program = pickle.loads(pickle.dumps(mt.trace(function(model), ROWS, mt.spec("i64[n]"))))
    for lengths in torch.tensor([[2, 5], [3, 20], [-1, -3]]):
        x = torch.randn(2, 8)
        np.testing.assert_allclose(program.run(x, lengths), model(x, lengths))


def test_a_fault_behind_a_branch_on_a_count_is_found():
    def model(x):
        kept = x[x > 0]
        return kept[:, None] @ torch.ones(3, 3) if kept.numel() > 5 else kept

    assert "inner sizes differ" in str(mt.check(function(model), VECTOR).errors[0])


def test_sizes_at_which_no_values_will_do_do_not_hold():
    report = mt.check(function(lambda x: x[x > 0].topk(5)), VECTOR)
    assert [report.holds(n=n) for n in (4, 100)] == [False, True]
    assert "needs values that give" in str(report)


def test_a_value_that_python_insists_on_is_undecided():
    def model(x, count):
        return torch.cat([x for _ in range(count[0])])

    inputs = VECTOR, mt.spec("i64[1]")
    report = mt.check(function(model), *inputs)
    assert (report.verdict, report.holds(n=3)) == ("undecided", None)
    with pytest.raises(mt.UndecidedError, match="becomes a Python number"):
        mt.estimate_memory(function(model), *inputs).at(n=3)
    assert report.program.run(torch.ones(3), torch.tensor([4])).shape == (12,)


@pytest.mark.parametrize(
    ("model", "works"),
    [
        (lambda x: x[torch.randint(0, 6, (1000,))], [False, True]),
        (lambda x: torch.linalg.cholesky(-torch.eye(4)) + x.sum(), [False, False]),
        (lambda x: torch.bincount(torch.arange(x.shape[0]) - 1), [False, False]),
    ],
)
def test_values_that_come_from_no_input_are_checked(model, works):
    report = mt.check(function(model), VECTOR)
    assert [report.holds(n=n) for n in (2, 6)] == works


def scaled_steps(model, x):
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.Adam(model.parameters())
    for _ in range(2):
        loss = model(x).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        print("%.3f" % loss.item(), f"{float(loss):.3f}", math.exp(loss.item()))  # noqa: UP031


def validation(model, x):
    with torch.no_grad():
        return [model(x).cpu().numpy() for _ in range(3)]


def rare_and_large(model, x):
    return model(x.repeat(50, 1)) if (x == 1).all().logical_not().logical_not() or x.isnan().any() else x


def rarely_large(model, x):
    return model(x.repeat(50, 1)) if (x == 1).any() else x


@pytest.mark.parametrize("step", [scaled_steps, validation, rare_and_large, rarely_large])
def test_memory_is_that_of_the_worse_side(step):
    model = nn.Sequential(nn.Linear(8, 512), nn.ReLU(), nn.Linear(512, 512))
    at = mt.estimate_memory(function(step), model, ROWS).at(n=64)
    assert at.peak == pytest.approx(real_peak(step, model, torch.ones(64, 8)), rel=0.02)


def test_memory_lists_the_branches_whose_worse_side_it_took():
    (place,) = mt.estimate_memory(function(rarely_large), nn.Identity(), ROWS).value_branches
    assert place.line == rarely_large.__code__.co_firstlineno + 1


def test_a_slice_is_bounded_by_its_tensor():
    def model(x, lengths):
        x = x[:, : int(lengths.max())]
        return (x @ x.mT).softmax(-1)

    at = mt.estimate_memory(function(model), mt.spec("f32[b, t, 8]"), mt.spec("i64[b]")).at(b=4, t=256)
    assert at.peak == pytest.approx(real_peak(model, torch.ones(4, 256, 8), torch.full((4,), 256)), rel=0.02)


def test_generate_is_sized_for_its_longest_output():
    def generate(model, tokens):
        return model.generate(tokens, max_new_tokens=5, do_sample=False, pad_token_id=0)

    config = hf.LlamaConfig(
        vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    memory = mt.estimate_memory(function(generate), hf.LlamaForCausalLM(config).eval(), mt.spec("i64[2, n]"))
    assert str(memory.program.outputs.shape) == "(2, n + 5)"


def newton(a):
    x = a.copy()
    while np.abs(x * x - a).max() > 1e-9:
        x = (x + a / x) / 2
    return x


def test_a_loop_on_values_ends_and_runs_for_as_long_as_eager_does():
    traced, a = metatensor.numpy.function(newton), np.array([2.0, 900.0])
    np.testing.assert_array_equal(mt.check(traced, mt.spec("f64[n]")).program.run(a), newton(a))
    assert mt.estimate_memory(traced, mt.spec("f64[n]")).at(n=1000).peak >= 3 * 8000


def test_a_loop_that_keeps_more_in_each_round_has_no_peak():
    def model(x):
        kept = []
        while True:
            kept.append(x := x / 2)
            if x.max() < 1:
                break
        return kept

    with pytest.raises(mt.UndecidedError, match="each round keeps more"):
        mt.estimate_memory(model, VECTOR)


def test_a_loop_over_a_count_is_traced_only_at_small_sizes_and_those_asked_for():
    rounds = 0

    def model(x):
        nonlocal rounds
        sums = []
        for row in x[x[..., 0] > 0]:
            rounds += 1
            sums.append(row.sum())
        return torch.stack(sums)

    memory = mt.estimate_memory(function(model), mt.spec("f32[b, n, 8]"))
    assert 0 < rounds < 100
    assert memory.at(b=3, n=20).peak == pytest.approx(real_peak(model, torch.ones(3, 20, 8)), rel=0.02)


def test_counts_of_experts_have_one_bin_for_each():
    def model(x):
        chosen = x.topk(2).indices.flatten()
        parts = x[chosen.argsort(stable=True) // 2].split(chosen.bincount(minlength=8).tolist())
        return torch.cat([part * number for number, part in enumerate(parts)])

    report, x = mt.check(function(model), ROWS), torch.randn(5, 8)
    assert report.verdict == "ok"
    np.testing.assert_array_equal(report.program.run(x), model(x))


@pytest.mark.parametrize("count", [torch.bincount, torch.unique])
def test_bins_and_distinct_values_are_limited_by_the_range_of_the_elements(count):
    def model(x):
        return x.new_zeros(len(count(x.argmax(1) + 3)), 100_000)

    peak = mt.estimate_memory(function(model), ROWS).at(n=64).peak
    assert peak == pytest.approx(real_peak(model, torch.eye(8).repeat(8, 1)), rel=0.01)


def test_a_few_rounds_do_not_vouch_for_a_loop_that_gathers_results():
    def model(x):
        kept = []
        while x.numel() > 0:
            kept.append(x[0])
            x = x[1:][(x[1:] - x[0]).abs() > 0.01]
        room = torch.zeros(5)
        room[: len(kept)] = torch.stack(kept)
        return room

    with pytest.raises(RuntimeError):
        model(torch.arange(50.0))
    report = mt.check(function(model), VECTOR)
    assert report.verdict == "undecided" and "let this loop go round" in str(report)
    assert report.holds(n=50) is None


@pytest.mark.parametrize("use", [lambda seen: torch.zeros(5)[len(seen)], lambda seen: torch.tensor(seen)[:5].sum()])
def test_a_few_rounds_do_not_vouch_for_code_that_counts_them(use):
    def model(x):
        seen = [1.0]
        while x.abs().max() > 1e-3:
            x = x / 2
            seen.append(x[0].item())
        return use(seen)

    report = mt.check(function(model), VECTOR)
    assert report.verdict == "undecided" and "let this loop go round" in str(report)


def test_an_operator_that_fails_on_one_guess_is_no_fault_at_every_size_if_another_guess_gets_further():
    def model(x, lengths):
        parts = x.split(lengths[lengths > 0].tolist())
        rows = torch.cat([part.view(len(part), -1) for part in parts])
        return rows * {3: 1.0}[int(lengths[0].float().exp())]

    report = mt.check(function(model), mt.spec("float32[n, 4]"), mt.spec("int64[k]"))
    assert report.verdict == "undecided", str(report)
