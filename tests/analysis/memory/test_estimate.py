"""Memory estimates against the CPU allocator."""

import pytest
import sympy
import torch
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

import metatensor as mt
from metatensor.report.text import memory_text
from metatensor.torch import decode_step, function, train_step
from tests.memory_oracle import real_peak

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS, TOKENS = mt.spec("float32[n, 256]"), mt.spec("int64[batch, seq]")


def layers(count=8):
    return nn.Sequential(*[nn.Linear(256, 256) for _ in range(count)])


def gpt2(**changes):
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=500, n_embd=64, n_layer=2, n_head=4, **changes))


def keeps_a_view(model, x):
    kept = [(x + step)[:, 0] for step in range(6)]
    return torch.stack(kept)


def keeps_a_clone(model, x):
    return torch.stack([(x + step)[:, 0].clone() for step in range(6)])


def plain_backward(model, x):
    model(x).sum().backward()


def checkpointed(model, x):
    for layer in model:
        x = checkpoint(layer, x, use_reentrant=False)
    x.sum().backward()


@torch.no_grad()
def repeated_under_autocast(model, x):
    with torch.autocast("cpu"):
        return [model(x).sum() for _ in range(5)]


def one_module_many_times(model, x):
    for _ in range(100):
        x = model[0](x)
    x.sum().backward()


def gathers(model, x):
    hidden = model[0](x)
    (hidden.topk(2).values.sum() + hidden[torch.arange(3)].sum() + hidden.max(0).values.sum()).backward()


@torch.no_grad()
def strided_linear(model, x):
    return model[0](x.view(4, -1, 256).transpose(0, 1))


@torch.no_grad()
def pools(model, x):
    return nn.functional.max_pool1d(x[None], 3, 1)


def mixes_dtypes(model, x):
    return x.double() * x


@pytest.mark.parametrize(
    "step",
    [
        keeps_a_view,
        keeps_a_clone,
        plain_backward,
        checkpointed,
        repeated_under_autocast,
        one_module_many_times,
        gathers,
        strided_linear,
        pools,
        mixes_dtypes,
    ],
)
def test_the_peak_is_eagers(step):
    model = layers()
    estimate = mt.estimate_memory(function(step), model, ROWS).at(n=2000).peak
    assert estimate == pytest.approx(real_peak(step, model, torch.ones(2000, 256)), rel=0.005)


@pytest.mark.parametrize(
    "make_step",
    [
        lambda model: model.eval().requires_grad_(False),
        train_step,
        decode_step,
        lambda model: train_step(model, "sgd", checkpointing=True),
    ],
)
def test_one_formula_gives_a_transformers_peak_at_three_sizes(make_step):
    memory = mt.estimate_memory(make_step(gpt2()), TOKENS)
    for batch, seq in (1, 200), (4, 32), (3, 256):
        model = gpt2()
        real = real_peak(make_step(model), torch.zeros(batch, seq, dtype=torch.int64), held=[model])
        at = memory.at(batch=batch, seq=seq)
        assert at.peak == pytest.approx(real, rel=0.02)
        assert at.peak == sum(at.by_kind.values()) == max(at.timeline)
        assert not memory.program.holds(batch=batch, seq=seq) or memory.peak.subs(
            dict(zip(sympy.sympify(TOKENS.shape), (batch, seq)))
        ) == pytest.approx(real, rel=0.02)


def test_a_formula_is_short_where_sizes_must_be_multiples():
    def levels(x, depth=3):
        below = levels(nn.functional.avg_pool2d(x, 2), depth - 1) if depth else None
        return x.sin() if below is None else torch.cat([x, nn.functional.interpolate(below, scale_factor=2)], 1)

    images = mt.spec("float32[batch, 4, height, width]")
    memory = mt.estimate_memory(function(levels), images)
    assert "//" not in memory.formula
    assert str(memory.program.outputs.shape) == "(batch, 16, height, width)"
    assert "where height % 8 == 0 and width % 8 == 0\n" in memory_text(memory, None, {}, False)
    for shape in (2, 4, 16, 24), (3, 4, 128, 96):
        formula = memory.peak.subs(dict(zip(sympy.sympify(images.shape), shape)))
        assert formula == pytest.approx(real_peak(levels, torch.ones(shape)), rel=0.01)


def test_tying_an_embedding_removes_exactly_its_bytes():
    tied, untied = (mt.estimate_memory(gpt2(tie_word_embeddings=tie).eval(), TOKENS).peak for tie in (True, False))
    assert sympy.simplify(untied - tied) == 500 * 64 * 4


def test_the_breakdown_of_a_training_step():
    model = layers(2)
    weights = sum(each.nbytes for each in model.parameters())
    at = mt.estimate_memory(train_step(model, optimizer_form="fused"), ROWS).at(n=2)
    assert at.by_kind["parameters"] == at.by_kind["gradients"] == weights
    assert at.by_kind["optimizer state"] == 2 * weights + 4 * 4
    assert at.by_module["0"] >= 2 * weights


def test_sizes_from_values_give_a_range():
    at = mt.estimate_memory(lambda x: x[x > 0].repeat(9), mt.spec("float32[n]")).at(n=100)
    assert at.peak_range == (100 * 4 + 100, 100 * 4 * 11)


def test_other_branches_are_traced_or_refused(tmp_path):
    memory = mt.estimate_memory(lambda x: x.repeat(10) if x.shape[0] > 100 else x.view(-1, 2), mt.spec("float32[n]"))
    assert [memory.at(n=n).peak for n in (100, 101)] == [400, 404 * 11]
    assert [memory.largest("n", budget) for budget in (7, 399, 4443, 44_000)] == [0, 98, 100, 1000]
    with pytest.raises(mt.SizeError, match="does not work"):
        memory.at(n=7)
    memory.program.save(tmp_path / "one.mtp")
    with pytest.raises(mt.SizeError, match="no path for these sizes"):
        mt.estimate_memory(mt.load(tmp_path / "one.mtp")).at(n=101)


def test_the_largest_size_fits_and_meets_the_constraints():
    memory = mt.estimate_memory(train_step(gpt2()), TOKENS)
    batch = memory.largest("batch", "1GiB", seq=128)
    assert memory.at(batch=batch, seq=128).peak <= 2**30 < memory.at(batch=batch + 1, seq=128).peak
    assert memory.largest("seq", "1TiB", batch=2) == 1024


def test_a_count_whose_largest_value_fails_gives_no_peak_from_a_small_one():
    @function
    def model(x):
        kept, table = x[x > 0], torch.zeros(8)
        return kept * sum(table[row] for row in range(len(kept)))

    memory = mt.estimate_memory(model, mt.spec("float32[n]"))
    assert memory.at(n=8).peak >= 2 * 8 * 4
    with pytest.raises(mt.UndecidedError, match="fails at its largest value"):
        memory.at(n=100)
    with pytest.raises(mt.UndecidedError, match="fails at its largest value"):
        mt.estimate_memory(model, mt.spec("float32[100]")).at()


def test_a_peak_that_grows_as_a_count_shrinks_is_taken_at_the_small_count():
    @function
    def model(x):
        rounds = sum(1 for _ in range(len(x[x > 0])))
        return torch.zeros(1000 * (len(x) - rounds))

    assert mt.estimate_memory(model, mt.spec("float32[n]")).at(n=10).peak >= 4 * 1000 * 10
