"""The formula in a loop's length. Its oracle is a trace with all the rounds, which other tests compare with eager."""

from functools import reduce
from itertools import accumulate

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import metatensor as mt
from metatensor.torch import fake_mode, function, train_step


class Recurrent(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.cell = nn.GRUCell(width, width)

    def forward(self, x):
        state, states = None, []
        for row in x.unbind(1):
            state = self.cell(row, state)
            states.append(state)
        return torch.stack(states, 1)


def mean_loss(model, x):
    return model(x).square().mean()


def checkpointed_loss(model, x):
    return checkpoint(model, x, use_reentrant=False).mean()


def chunked_loss(model, x):
    def part_of_loss(part):
        return functional.log_softmax(model.cell(part.flatten(0, 1)), -1).sum()

    return sum(checkpoint(part_of_loss, part, use_reentrant=False) for part in (x * model.cell.bias_ih[0]).split(4, 1))


def folded_loss(model, x):
    states = list(accumulate(x.unbind(1), lambda state, row: model.cell(row, state)))
    return torch.stack(states).mean() + reduce(torch.add, x.unbind(1)).sum()


def patches(model, x):
    parts = [model.cell(x[row, column][None]) for row in range(x.shape[0]) for column in range(x.shape[1])]
    return torch.cat(parts).sum()


def formula_at(memory, **sizes):
    return int(memory.peak.subs({symbol: sizes[symbol.name] for symbol in memory.peak.free_symbols}))


@pytest.mark.parametrize("loss", [mean_loss, checkpointed_loss, chunked_loss, folded_loss, patches])
def test_the_formula_gives_the_peak_of_all_rounds(loss):
    step = train_step(Recurrent(), loss=loss, optimizer="sgd")
    sizes = {"b": 5, "t": 8} if loss is patches else {"b": 3, "t": 43}
    memory = mt.estimate_memory(step, mt.spec("float32[b, t, 16]"))
    assert formula_at(memory, **sizes) == mt.estimate_memory(step, mt.empty(*sizes.values(), 16)).at().peak


def test_a_long_loop_is_not_traced_and_yet_counts_every_round():
    with fake_mode():
        step = train_step(Recurrent(256).cuda(), loss=mean_loss, optimizer="sgd")
    memory = mt.estimate_memory(step, mt.spec("float32[8, t, 256]@cuda"))
    in_full = memory.at(t=60)
    with mt.limits(operators=10_000):
        abridged = memory.at(t=60)
    assert len(abridged.timeline) < len(in_full.timeline) / 8
    assert (abridged.peak, abridged.by_kind, abridged.flops) == (in_full.peak, in_full.by_kind, in_full.flops)
    assert abridged.seconds == pytest.approx(in_full.seconds, rel=0.02)
    assert abridged.executor_peak is None and any("stand for all" in sentence for sentence in abridged.assumptions)
    largest = memory.largest("t", "24GiB")
    assert memory.at(t=largest).peak <= 24 * 2**30 < memory.at(t=largest + 1).peak
    fit = memory.fit(gpu="rtx4090", vary="t")
    assert fit.fits and 0.8 * largest < fit.largest <= fit.limit < largest


def test_a_loop_that_is_not_proved_is_traced_at_each_length():
    def keeps_every_third(x):
        return torch.stack([x[step] * 2 for step in range(len(x)) if step % 3 == 0])

    memory = mt.estimate_memory(function(keeps_every_third), mt.spec("float32[t, 4]"))
    assert memory.at(t=30).peak == (30 + 10 + 10) * 16


def test_a_table_ends_the_search_for_a_length():
    def with_table(x):
        table = torch.zeros(10**6, 4)
        return torch.stack([x[step] + table[step] for step in range(len(x))])

    memory = mt.estimate_memory(function(with_table), mt.spec("float32[t, 4]"))
    assert memory.largest("t", "1GiB") == 10**6
    with pytest.raises(mt.SizeError, match=r"at t=2000000: .* of size 1000000"):
        memory.at(t=2 * 10**6)


def test_a_loop_that_fails_at_short_lengths_has_a_peak():
    memory = mt.estimate_memory(function(lambda x: [row * 2 for row in x][7]), mt.spec("float32[t, 4]"))
    assert memory.at(t=30).peak == (30 + 30) * 16


def test_the_formula_of_an_unproved_loop_is_shown_with_its_length():
    def every_fifth(x):
        return torch.stack([x[step] * 2 for step in range(x.shape[0]) if step % 5 == 0])

    memory = mt.estimate_memory(function(every_fifth), mt.spec("float32[t, 4]"))
    assert " where t == " in repr(memory) and " where t == " in memory._repr_html_()
    assert "where" not in repr(mt.estimate_memory(function(torch.relu), mt.spec("float32[t, 4]")))
