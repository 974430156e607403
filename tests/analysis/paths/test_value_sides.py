"""Branches on values that matter only together, or only for some sizes. Eager shows that each case can occur."""

import pytest
import torch

import metatensor as mt
from metatensor.torch import function
from tests.memory_oracle import real_peak

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS, VECTOR = mt.spec("f32[n, 8]"), mt.spec("f32[n]")


def lengthened(x, calls):
    """`x`, after so many calls that no trace is made merely because it is cheap."""
    for _ in range(calls):
        x = x * 1
    return x


def by_layout(x, y, calls):
    x = lengthened(x, calls)
    if (x > 1).any():
        x = x[:, :4]
    if (y > 1).any():
        x = x @ torch.ones(8, 8)
    return x


def by_flag(x, y, calls):
    x, width = lengthened(x, calls), 8
    if (x > 1).any():
        width = 4
    if (y > 1).any():
        x = x @ torch.ones(width, 8)
    return x


@pytest.mark.parametrize("calls", [0, 2100])
@pytest.mark.parametrize("model", [by_layout, by_flag])
def test_sides_that_fail_only_together_are_found(model, calls):
    with pytest.raises(RuntimeError):
        model(torch.full((2, 8), 2.0), torch.full((2, 8), 2.0), calls)
    report = mt.check(function(model), ROWS, ROWS, calls)
    assert report.verdict == ("undecided" if calls else "fault") and "@ torch.ones" in str(report)
    assert report.holds(n=2) is None


def test_sides_that_rule_each_other_out_are_no_fault():
    def exclusive(x, ids):
        if ids.sum() > 4:
            x = x[:, :4]
        if ids.sum() < 2:
            x = x @ torch.ones(8, 8)
        return x

    assert mt.check(function(exclusive), ROWS, mt.spec("i64[n]")).verdict != "fault"


def test_many_sides_that_change_nothing_later_leave_the_verdict_ok():
    def model(x):
        for limit in range(3):
            x = x.clamp(max=limit) if (x > 9).any() else x
            x = x.clamp(min=-limit) if (x < -9).any() else x
            x = x.nan_to_num() if x.isnan().any() else x
        return x

    assert mt.check(function(model), ROWS).ok


def widened_many_times(x):
    for _ in range(2):
        x = x.repeat(1, 2) if x[0, 0] > 0 else x
        x = x.repeat(1, 3) if x[0, 1] > 0 else x
    return x


def test_combinations_beyond_the_limit_of_paths_are_undecided():
    assert mt.check(function(widened_many_times), ROWS).ok
    with mt.limits(paths=8):
        report = mt.check(function(widened_many_times), ROWS)
    assert report.verdict == "undecided" and "in every combination" in str(report)


def test_what_the_unlikely_side_needs_of_sizes_is_a_constraint():
    def model(x):
        return x.view(-1, 4) if (x > 1).any() else x

    with pytest.raises(RuntimeError):
        model(torch.full((6,), 2.0))
    report = mt.check(function(model), VECTOR)
    assert report.ok and [each.text for each in report.requirements] == ["n % 4 == 0"]
    assert [report.holds(n=n) for n in (6, 8)] == [None, True]


def test_what_a_side_needs_is_no_constraint_if_no_values_take_it():
    report = mt.check(function(lambda x: x.view(-1, 4) if x.abs().sum() < 0 else x), VECTOR)
    assert report.verdict == "undecided" and not report.requirements


def test_what_a_side_needs_is_no_constraint_if_its_count_ensures_it():
    report = mt.check(function(lambda x: x[2] if len(x[x > 0]) > 2 else x), VECTOR)
    assert report.ok and not report.requirements


def test_holds_is_not_true_where_the_model_rejects_all_values_that_occur():
    def model(x):
        assert ((x - x.mean()) > 0).all()
        return x

    assert mt.check(function(model), VECTOR).holds(n=3) is None


@pytest.mark.parametrize(("rows", "verdict"), [(5, "undecided"), (8, "ok")])
def test_a_count_that_becomes_a_python_number_is_tried_at_its_largest(rows, verdict):
    def model(x):
        table = torch.ones(rows, 8)
        for position in range(int((x[0] > 0).sum())):
            x = x + table[position]
        return x

    if verdict != "ok":
        with pytest.raises(IndexError):
            model(torch.ones(2, 8))
    assert mt.check(function(model), ROWS).verdict == verdict


def free_until_written(x, y, calls):
    x = lengthened(x, calls)
    x = x.expand(50, *x.shape) if (x > 1).any() else x.t().t().t().t()
    return x * 2 if (y > 1).any() else x


def nested_in_the_smaller_side(x, y, calls):
    x = lengthened(x, calls)
    if not (x > 1).any():
        return x.repeat(5, 1)
    return x.repeat(50, 1) if (y > 1).any() else x


def kept_below_an_earlier_peak(x, y, calls):
    x = lengthened(x, calls)
    x.repeat(50, 1)
    first = x.repeat(40, 1) if (x > 1).any() else x.t().t()
    second = x.repeat(40, 1) if (y > 1).any() else x.t().t()
    return first.sum() + second.sum()


@pytest.mark.parametrize("model", [free_until_written, nested_in_the_smaller_side, kept_below_an_earlier_peak])
def test_the_peak_of_a_long_program_takes_sides_together(model):
    peak = mt.estimate_memory(function(model), ROWS, ROWS, 2100).at(n=64).peak
    x, y = torch.full((64, 8), 2.0), torch.full((64, 8), 2.0)
    assert peak == pytest.approx(real_peak(lambda x, y: model(x, y, 2), x, y), rel=0.02)


@pytest.mark.parametrize("count", [1, 3, 6])
def test_the_peak_takes_a_branch_that_only_a_middling_count_takes(count):
    def model(x):
        rounds = len(range(int((x[0] > 0).sum())))
        return x.repeat(50, 1) if rounds == count else x

    x = (torch.arange(8) < count).float().repeat(64, 1)
    assert mt.estimate_memory(function(model), ROWS).at(n=64).peak == pytest.approx(real_peak(model, x), rel=0.02)
