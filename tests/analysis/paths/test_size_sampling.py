"""Values that follow from the sizes by no formula are proved to fit, or else the verdict is undecided."""

import pytest
import torch

import metatensor as mt
from metatensor.analysis.paths.index_ranges import IndexRanges
from metatensor.api.program import graph_of
from metatensor.symbolic import Substitution
from metatensor.torch import function


def is_last_100(x):
    return torch.arange(len(x)).flip(0)[0] == 100


FAIL_AT_101 = {
    "branch": lambda x: x.view(2, -1) if is_last_100(x) else x,
    "count": lambda x: x[: len(x[:1][is_last_100(x)[None]]) + 1].view(1),
    "assertion": lambda x: torch._assert_async(~is_last_100(x)),
    "bins": lambda x: torch.bincount(-is_last_100(x).long()[None]),
    "repeats": lambda x: torch.repeat_interleave(-is_last_100(x).long()[None]),
    "division": lambda x: torch.arange(3) // (~is_last_100(x)).long(),
}


@pytest.mark.parametrize("model", FAIL_AT_101.values(), ids=FAIL_AT_101)
def test_a_failure_between_the_samples_is_not_ok(model):
    model(torch.ones(100))
    with pytest.raises(RuntimeError):
        model(torch.ones(101))
    report = mt.check(function(model), mt.spec("float32[n]"))
    assert (report.verdict, report.holds(n=100)) == ("undecided", True)
    assert report.holds(n=101) is not True
    assert [mt.check(function(model), mt.empty(mt.Dim("n", max=most))).ok for most in (100, 101)] == [True, False]


@pytest.mark.parametrize(
    "model",
    [
        lambda x: torch.bincount(torch.arange(len(x)) % 3),
        lambda x: torch.arange(len(x)) // (torch.arange(len(x)) + 1),
        lambda x: torch._assert_async((torch.arange(len(x)) >= 0).all()),
        lambda x: (torch.arange(len(x)) % 3).nonzero(),
        lambda x: x[torch.arange(len(x)) % 3 == 1] + x[1::3],
        lambda x: x[torch.ones_like(x) > 0].view(len(x)),
        lambda x: x * 2 if len((torch.arange(len(x)).flip(0) % 7 == 0).nonzero()) else x,
        lambda x: x * 2 if torch.arange(len(x)).max() > 40 else x,
    ],
)
def test_bounds_or_a_trace_of_each_side_prove_all_sizes(model):
    assert mt.check(function(model), mt.spec("float32[n]")).verdict == "ok"


@pytest.mark.parametrize(("period", "rest"), [(2, 0), (3, 1), (5, 4), (3, 3)])
def test_the_count_of_a_periodic_mask_is_eagers(period, rest):
    def places(x):
        return (torch.arange(len(x)) % period == rest).nonzero()

    graph = graph_of(mt.trace(function(places), mt.spec("float32[n]")))
    (binder,) = graph.binders.values()
    count = IndexRanges(graph).count_of(binder.inputs[0], binder)
    for n in range(1, 12):
        assert Substitution({"n": n})(count) == len(places(torch.ones(n)))


def test_a_branch_on_a_computed_mask_is_proved_by_both_of_its_sides():
    class Translator(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = torch.nn.Transformer(8, 2, 1, 1, 8, batch_first=True)

        def forward(self, source, target):
            masks = [torch.nn.Transformer.generate_square_subsequent_mask(x.shape[1]) for x in (source, target)]
            return self.model(source, target, *masks)

    report = mt.check(Translator(), mt.spec("float32[b, s, 8]"), mt.spec("float32[b, t, 8]"))
    assert (report.verdict, report.requirements) == ("ok", [])


@pytest.mark.parametrize("other_side", [lambda x: x.view(-1, 7).flatten(), lambda x: x[1:], lambda x: x.view(2, -1, 0)])
def test_a_computed_branch_whose_sides_differ_stays_undecided(other_side):
    def model(x):
        is_far = (torch.arange(len(x)).double().sqrt() > 1000).any()
        return other_side(x) if is_far else x

    assert mt.check(function(model), mt.spec("float32[n]")).verdict == "undecided"


def test_a_check_of_real_weights_is_listed_as_one_of_data_is():
    class Policy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.log_scale = torch.nn.Parameter(torch.zeros(4))

        def forward(self, x):
            return torch.distributions.Normal(x, (torch.zeros(x.shape) + self.log_scale).exp()).mean

    report = mt.check(Policy(), mt.spec("float32[b, 4]"))
    assert report.verdict == "ok" and report.value_branches
