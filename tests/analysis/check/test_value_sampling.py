"""What operators need of values, judged on several kinds of random data. Eager shows that each kind works."""

import copy

import pytest
import torch

import metatensor as mt
from metatensor.torch import function

ROWS = mt.spec("f32[n, 8]")


def hardest(x, mask):
    return x.flatten().topk(int(mask.byte().float().sum())).values


def labelled(x, one_hot):
    return x[one_hot == 1] + x[:, 0]


def by_class(x, labels):
    return x.new_ones(int(labels.min()))


@pytest.mark.parametrize(
    ("model", "second"),
    [(hardest, torch.rand(5, 8).round()), (labelled, torch.eye(8)[:5]), (by_class, torch.rand(5, 8))],
)
def test_what_a_common_kind_of_data_meets_is_no_fault(model, second):
    model(torch.randn(5, 8), second)
    report = mt.check(function(model), ROWS, ROWS)
    assert report.verdict == "undecided" and "did and normal data did not" in str(report)


def test_a_mask_of_bools_may_select_as_many_in_each_row():
    def visible(x, mask):
        return x[~mask].view(len(x), -1)

    visible(torch.randn(5, 8), torch.eye(8, dtype=torch.bool)[:5])
    report = mt.check(function(visible), ROWS, mt.spec("bool[n, 8]"))
    assert report.verdict == "undecided" and "one-hot rows did" in str(report)


@pytest.mark.parametrize("model", [lambda x: x[x > 0] + x.flatten(), lambda x: torch.stack([x[x < -0.5], x[x > 1.5]])])
def test_data_of_which_a_selection_takes_all_or_nothing_do_not_excuse_it(model):
    report = mt.check(function(model), ROWS)
    assert report.verdict == "fault" and "fails for nearly all values" in str(report)


@pytest.mark.parametrize(("limit", "verdict", "holds"), [(0, "ok", True), (-9, "undecided", None)])
def test_a_write_by_a_mask_needs_as_many_values_as_it_selects(limit, verdict, holds):
    def model(x):
        result = torch.zeros_like(x)
        result[x > 0] = x[x > limit]
        return result

    if verdict != "ok":
        with pytest.raises(RuntimeError):
            model(torch.linspace(-1, 1, 40).view(5, 8))
    report = mt.check(function(model), ROWS)
    assert (report.verdict, report.holds(n=5)) == (verdict, holds)


@pytest.mark.parametrize(
    ("layer", "verdict"),
    [(torch.nn.LayerNorm(8), "undecided"), (torch.nn.Linear(8, 1), "fault")],
    ids=["norm", "linear"],
)
def test_a_side_that_only_made_up_weights_take_is_no_fault(layer, verdict):
    def model(layer, x):
        return x.transpose(0, 5) if (layer(x) < -0.3).all() else x

    row = -99 * layer.weight.detach().sign().view(1, 8)
    assert bool((layer(row) < -0.3).all()) == (verdict == "fault")
    assert mt.check(function(model), copy.deepcopy(layer).to("meta"), ROWS).verdict == verdict


def test_one_side_is_never_taken_and_the_other_never_works():
    def pick(y, ids):
        centred = y - y.mean(0, keepdim=True)
        large = centred[centred > 0.7]
        if large.numel() > 2:
            large = large.max() - large
        return large[ids % len(large)]

    with pytest.raises(RuntimeError, match="ZeroDivision"):
        pick(torch.randn(1, 8), torch.tensor([3]))
    report = mt.check(function(pick), ROWS, mt.spec("i64[n]"))
    assert (report.holds(n=1), report.holds(n=4)) == (None, True)
