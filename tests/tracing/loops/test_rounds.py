"""Loops that an induction proves, and loops that would fool one. Eager is the oracle, at lengths past each trap."""

import functools
import itertools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import metatensor as mt
from metatensor import numpy as mtnp
from metatensor.symbolic import substitute
from metatensor.torch import function

SPEC = mt.spec("float32[2, t, 4]")
LENGTHS = (1, 2, 3, 4, 5, 9, 10, 16, 17, 23, 100, 101, 102, 180)
TABLE, WEIGHT = torch.zeros(9, 4), torch.zeros(4, 4, requires_grad=True)
PROVED, TRAPS = [], []
calls = 0


def proved(model):
    PROVED.append(model)
    return model


def trap(model):
    TRAPS.append(model)
    return model


@proved
def carried_state(x):
    state, states = None, []
    for step in range(x.shape[1]):
        state = x[:, step] if state is None else (state @ WEIGHT + x[:, step]).tanh()
        states.append(state)
    return torch.stack(states, 1), states[-1]


@proved
def repeated_list(x):
    return torch.stack(x.shape[1] * [x[:, 0]], 1) + x, torch.cat([x[:, :1], x[:, -1:]] * x.shape[1] + [x], 1)


@proved
def writes_into_a_slice(x):
    result = torch.empty_like(x)
    for step in reversed(range(len(x[0]))):
        result[:, step] = x[:, step] + TABLE[step]
    return (result,)


@proved
def chunks_with_a_short_end(x):
    return (torch.cat([x[:, start : min(start + 4, x.shape[1])] * 2 for start in range(0, x.shape[1], 4)], 1),)


@proved
def chunks_that_must_be_alike(x):
    return (torch.stack(x.split(4, 1)),)


@proved
def begins_with_the_short_end(x):
    parts = []
    for part in reversed(x.split(4, 1)):
        width = part.shape[1]
        parts += [part, part / width]
    return (torch.cat(parts[::-1], 1),)


@proved
def one_chunk_for_each_step(x):
    return (torch.cat([part * 2 for part in x.chunk(x.size(1), dim=1)], 1),)


@proved
def lists_of_positions(x):
    positions = list(range(x.shape[1]))
    pooled = [-1] + positions[1::2]  # noqa: RUF005
    return TABLE[torch.tensor(positions[::-1][1:], dtype=torch.long) - 1], x.new_zeros(len(pooled), pooled[-1] + 1)


@proved
def counts_down_in_steps(x):
    return (torch.stack([x[:, step] for step in range(x.shape[1] - 1, -1, -3)]),)


@proved
def checkpointed_loss(x):
    parts = zip((x @ WEIGHT).split(4, 1), x.split(4, 1))
    loss = sum(checkpoint(torch.mul, part, target, use_reentrant=False).sum() for part, target in parts)
    return torch.autograd.grad(loss, WEIGHT)


@proved
def mapped(x):
    rows = map(lambda row, step: row + TABLE[step], x.unbind(1), range(x.shape[1]))
    return torch.stack(list(rows)), torch.cat(tuple(map(torch.tanh, x.split(4, 1))), 1)


@proved
def folded(x):
    joined = functools.reduce(lambda done, part: torch.cat([done, part], 1), x.split(4, 1))
    return joined, functools.reduce(torch.add, x.unbind(1)[2:], x[:, 0])


@proved
def running_totals(x):
    totals = torch.stack(list(itertools.accumulate(x.unbind(1), initial=x[:, 0])))
    return totals, torch.stack([late - early for early, late in itertools.pairwise(x[0])])


@proved
def two_layers(x):
    rows = x.unbind(1)
    for _ in range(2):
        state, states = torch.zeros(2, 4), [torch.zeros(2, 4)]
        for step, row in enumerate(rows):
            state = state * step + row
            states.append(state)
        rows = states[::-1]
    return (torch.stack(rows),)


@proved
def nested(x):
    products = []
    for row in x[0]:
        for other in x[1]:
            products.append(row * other)
    return (torch.cat(products),)


@proved
def names_the_inner_sequence(x):
    total = 0
    for row in x[0]:
        parts = (x[1] * row).split(2)
        total = total + sum(part.sum(0) for part in parts)
    return (total,)


@proved
def decodes_backwards(x):
    state, tokens = torch.zeros(2, 4), [torch.zeros(2, 1)]
    for row in reversed(x.unbind(1)):
        state = state + row + TABLE[state.argmax(-1)]
        tokens.insert(0, state)
    return torch.cat(tokens, 1), tokens[0], tokens[-1]


@proved
def growing_cache(x):
    cache = x[:, :0]
    for step in range(x.shape[1]):
        cache = torch.cat([cache, x[:, step : step + 1]], 1)
        scores = cache @ cache.mT
    return cache, scores


@proved
def keeps_its_own_position(x):
    start, result = 0, torch.zeros_like(x)
    for part in x.split(3, 1):
        result[:, start : start + part.shape[1]] = part
        start += part.shape[1]
    return (result[:, :start],)


@proved
def looks_up_positions(x):
    return (torch.stack([TABLE[torch.arange(step, step + 2)] for step in range(x.shape[1])]),)


@proved
def counts_its_list(x):
    rows = list(x.unbind(1))
    if len(rows) > 100:
        raise ValueError
    return (rows[4],)


@proved
def consumes_a_generator(x):
    def windows():
        for start in range(x.shape[1] - 2):
            yield x[:, start : start + 3]

    total = torch.zeros(2, 3, 4)
    for window in windows():
        total = total + window
    return (total,)


@proved
def leaves_at_once(x):
    for step in range(x.shape[1]):
        if step:
            return (x[:, :step],)
    return (x,)


@trap
def local_counter(x):
    count = 0
    for _ in x[0]:
        count = count + 1
        assert count <= 100
    return (x,)


@trap
def counter_in_a_fold(x):
    return (x.new_zeros(100 - functools.reduce(lambda count, _: count + 1, x[0], 0)),)


@trap
def sum_of_positions(x):
    for total in itertools.accumulate(range(x.shape[1])):
        assert total <= 5000
    return (x,)


@trap
def counter_in_a_mapped_function(x):
    count = counter()
    for counted in map(lambda _: count(), x[0]):  # noqa: C417
        assert counted <= 100
    return (x,)


@trap
def counter_that_doubles(x):
    count = 1
    for _ in x[0]:
        count *= 2
    assert count <= 2**100
    return (x,)


@trap
def attribute(x):
    holder = types.SimpleNamespace(inner={"count": 0})
    for _ in x[0]:
        holder.inner["count"] += 1
    assert holder.inner["count"] <= 100
    return (x,)


def count_a_call(step=1):
    global calls
    calls = calls + step if step else 0
    return calls


@trap
def global_of_a_callee(x):
    count_a_call(0)
    for _ in x[0]:
        assert count_a_call() <= 100
    return (x,)


def counter():
    count = 0

    def following():
        nonlocal count
        count = count + 1
        return count

    return following


@trap
def closure_cell(x):
    following = counter()
    for _ in x[0]:
        assert following() <= 100
    return (x,)


@trap
def iterator(x):
    numbers = itertools.count()
    for _ in x[0]:
        assert next(numbers) < 100
    return (x,)


@trap
def generator_that_runs_out(x):
    numbers = (None for _ in itertools.repeat(None, 100))
    for _ in x[0]:
        assert next(numbers, 0) is None
    return (x,)


@trap
def consumer_with_a_count(x):
    return (torch.stack(list(itertools.islice((row for row in x[0]), 100))),)


@trap
def length_of_the_list(x):
    rows = []
    for row in x[0]:
        if len(rows) < 100:
            rows.append(row)
    return (torch.stack(rows),)


@trap
def breaks_late(x):
    rows = []
    for step, row in enumerate(x[0]):
        if step == 100:
            break
        rows.append(row)
    return (torch.stack(rows),)


@proved
def breaks_in_the_third_round(x):
    for step in range(x.shape[1]):
        row = TABLE[step]
        if step >= 2:
            break
    return (row,)


@trap
def breaks_before_the_table_ends(x):
    for step in range(x.shape[1]):
        row = TABLE[step]
        if step == x.shape[1] - 97:
            break
    return (row,)


@trap
def uses_up_a_sequence(x):
    rest = range(x.shape[1] + 100)
    for _ in x[0]:
        rest = rest[2:]
    return (x if rest else x[0],)


@trap
def draws_random_numbers(x):
    draw = random.Random(2)
    for _ in x[0]:
        if draw.random() < 0.01:
            return (x[0],)
    return (x,)


@trap
def global_that_is_not_named(x):
    count_a_call(0)
    for _ in x[0]:
        globals()["calls"] += 1
    return (x.new_zeros(100 - globals()["calls"]),)


@trap
def catches_the_end_of_a_table(x):
    rows = []
    for step in range(x.shape[1]):
        try:
            rows.append(torch.zeros(100, 4)[step])
        except IndexError:
            rows.append(torch.zeros(5))
    return (torch.stack(rows),)


@trap
def tensor_as_counter(x):
    count = torch.zeros(())
    for _ in x[0]:
        count = count + 1
    assert count.tolist() <= 100
    return (x,)


@trap
def tensor_as_index(x):
    position = torch.zeros(1, dtype=torch.long)
    for _ in x[0]:
        position = position + 1
    return (torch.zeros(101)[position],)


@trap
def stacked_positions(x):
    positions = torch.cat([part * 1 for part in torch.arange(x.shape[1]).flip(0).split(1)])
    return (torch.zeros(100)[positions.flip(0)[50:]],)


@trap
def array_as_counter(x):
    count = np.zeros(1)
    for _ in x[0]:
        count = count + 1
    assert count[0] <= 100
    return (x,)


@trap
def one_bad_round(x):
    for step in range(x.shape[1]):
        x.new_zeros(abs(step - 100) - 1)
    return (x,)


@trap
def dict_of_rounds(x):
    return (x.new_zeros(100 - len({step: -step for step in range(x.shape[1])})),)


@trap
def list_from_outside(x, rows=[]):  # noqa: B006
    rows.clear()
    for row in x[0]:
        rows.append(row)
    return (x.new_zeros(100 - len(rows)),)


def eager_shapes(model, x):
    try:
        return [tuple(tensor.shape) for tensor in model(x)]
    except (RuntimeError, IndexError, AssertionError, ValueError):
        return None


def assert_agrees_with_eager(report, model, zeros=torch.zeros):
    for length in LENGTHS:
        expected = eager_shapes(model, zeros((2, length, 4)))
        assert report.holds(t=length) == (expected is not None), length
        if expected is not None and (report.outputs_where is None or length > 20):
            assert [tuple(substitute(size, {"t": length}) for size in out.shape) for out in report.outputs] == expected


@pytest.mark.parametrize("model", PROVED)
def test_a_loop_is_proved(model):
    report = mt.check(function(model), SPEC)
    assert report.ok, report
    assert_agrees_with_eager(report, model)


@pytest.mark.parametrize("model", TRAPS)
def test_no_state_fools_an_induction(model):
    with mt.limits(operators=4000):
        report = mt.check(function(model), SPEC)
    assert report.verdict != "fault"
    if report.ok:
        assert_agrees_with_eager(report, model)
    else:
        assert "no induction, since" in report.undecided[0].reason


def test_a_fold_without_a_first_value_needs_an_item():
    def total(x):
        return functools.reduce(torch.add, x.unbind(1)[2:])

    report = mt.check(function(total), SPEC)
    assert report.ok and [needed.text for needed in report.requirements] == ["t >= 3"]
    assert report.outputs.shape == total(torch.zeros(2, 3, 4)).shape
    with pytest.raises(TypeError):
        total(torch.zeros(2, 2, 4))


def test_a_table_limits_the_length():
    assert [needed.text for needed in mt.check(function(writes_into_a_slice), SPEC).requirements] == ["t <= 9"]
    assert mt.check(function(writes_into_a_slice), mt.empty((2, mt.Dim("t", max=1000), 4))).verdict == "fault"


@pytest.mark.parametrize("index", [lambda step: step, lambda step: torch.arange(step, step + 1)])
def test_a_far_limit_is_illustrated_without_tracing_every_round(index):
    def with_long_table(x):
        table = torch.zeros(10**6, 4)
        return sum(table[index(step)] for step in range(x.shape[1]))

    (needed,) = mt.check(function(with_long_table), SPEC).requirements
    assert (needed.counterexample, needed.nearest) == ({"t": 10**6 + 1}, [{"t": 10**6}])
    assert isinstance(needed.error, IndexError)


def test_each_line_has_its_shapes_for_all_lengths():
    assert "float32[2, t, 4]" in mt.shapes(function(carried_state), SPEC).lines[-1].shapes


def test_numpy_loops_are_proved():
    def recurrent(x):
        state, states = np.zeros(4, np.float32), []
        for row in x[0]:
            state = np.tanh(state + row)
            states.append(state)
        return np.stack(states, 1), np.array(states), np.concatenate(states)

    report = mt.check(mtnp.function(recurrent), SPEC)
    assert report.ok
    assert_agrees_with_eager(report, recurrent, np.zeros)


def test_metatensor_loops_are_proved():
    def rows_and_parts(x):
        return mt.stack([x[:, step] for step in range(x.shape[1])]), mt.cat([part * 2 for part in x.split(4, 1)], 1)

    report = mt.check(rows_and_parts, SPEC)
    assert report.ok and str(report.outputs) == "(MetaTensor(float32[t, 2, 4]), MetaTensor(float32[2, t, 4]))"


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.step = nn.Linear(4, 4)

    def forward(self, x):
        state, states = torch.zeros_like(x[:, 0]), []
        for row in x.unbind(1):
            state = self.step(state) + row
            states.append(state)
        return torch.stack(states, 1)


def test_the_program_of_a_proof_has_all_its_rounds(tmp_path):
    model, x = Recurrent(), torch.randn(2, 11, 4)
    report = mt.check(model, SPEC)
    assert report.ok and not report.program.holds(t=11)
    np.testing.assert_allclose(report.program.run(x.numpy()), model(x).detach(), rtol=1e-4, atol=1e-4)
    report.all_paths().save(tmp_path / "short.mtp")
    with pytest.raises(mt.RunError):
        mt.load(tmp_path / "short.mtp").run(x.numpy(), weights=model.state_dict())


def test_the_summary_counts_every_round():
    assert "64*t" in mt.check(Recurrent(), SPEC).summary()
