import numpy as np
import torch
from torch import nn

import metatensor as mt
from metatensor.report.data import check_data
from metatensor.torch import function

SPEC = mt.spec("float32[b, t, 4]")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.step = nn.Linear(4, 4)

    def forward(self, x):
        state, states = torch.zeros_like(x[:, 0]), []
        for index in range(x.shape[1]):
            state = self.step(state) + x[:, index] * {0: 0.5}.get(index, 1)
            states.append(state)
        return torch.stack(states, 1)


def in_chunks(x):
    return torch.stack(list({start: x[:, start : start + 4] for start in range(0, x.shape[1], 4)}.values()))


def with_table(x):
    table = [torch.zeros(4)] * 200
    return sum(x[:, index] + table[index] for index in range(x.shape[1]))


def halving(x):
    while x.shape[1] > 1:
        x = x[:, ::2]
    return x


def works_in_eager(model, sizes):
    try:
        model(torch.zeros(sizes["b"], sizes["t"], 4))
    except (RuntimeError, IndexError):
        return False
    return True


def test_a_loop_is_tried_at_many_sizes_and_not_called_proved():
    report = mt.check(Recurrent(), SPEC)
    assert report.verdict == "undecided"
    assert {1, 7, 128, 1024} <= {each.sizes["t"] for each in report.samples}
    assert f"works at all {len(report.samples)} sizes tried, up to t=1024; not proved" in str(report)
    assert "--dim 't<=32'" in str(report)
    assert check_data(report)["samples"][0] == {"sizes": {"b": 2, "t": 1}, "error": None}


def test_the_advice_gives_a_proof():
    assert mt.check(function(in_chunks), mt.empty((2, mt.Dim("t", max=32, multiple_of=4), 4))).ok


def test_samples_fail_where_eager_does():
    for model in in_chunks, with_table:
        report = mt.check(function(model), SPEC)
        outcomes = [each.error is None for each in report.samples]
        assert outcomes == [works_in_eager(model, each.sizes) for each in report.samples]
        assert f"works at {sum(outcomes)} of {len(outcomes)} sizes tried" in str(report)


def test_a_declared_end_that_fails_is_a_fault():
    (error,) = mt.check(function(with_table), mt.empty((mt.Dim("b"), mt.Dim("t", max=201), 4))).errors
    assert error.sizes["t"] == 201 and not works_in_eager(with_table, error.sizes)


def test_sampling_stops_before_a_trace_gets_too_long():
    with mt.limits(operators=20_000):
        assert max(each.sizes["t"] for each in mt.check(Recurrent(), SPEC).samples) <= 128


def test_a_loop_that_halves_a_size_is_proved_for_all_that_can_exist():
    assert mt.check(function(halving), SPEC).ok


def test_holds_at_and_run_answer_at_any_size():
    model, x = Recurrent(), torch.randn(3, 77, 4)
    report = mt.check(model, SPEC)
    assert report.holds(b=3, t=77)
    assert mt.estimate_memory(model, SPEC).at(b=3, t=77).peak == mt.estimate_memory(model, x).at().peak
    np.testing.assert_allclose(report.all_paths().run(x.numpy()), model(x).detach(), rtol=1e-4, atol=1e-4)
