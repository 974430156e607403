"""Warnings: likely bugs that leave the verdict as it is."""

# ruff: noqa: F722
import json
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

import metatensor as mt
from metatensor.torch import function


def warned(fn, *specs):
    report = mt.check(function(fn), *map(mt.spec, specs))
    assert report.ok
    return report.warnings


def test_a_missing_contiguous_is_in_the_headline():
    report = mt.check(function(lambda x: x.transpose(1, 2).view(len(x), -1, 64)), mt.spec("f32[b, 4, t, 16]"))
    (warning,) = report.warnings
    assert "t == 1" in warning and "view" in warning and "test_suspicions.py" in warning
    assert "WARNING" in next(line for line in str(report).splitlines() if line.startswith("ok"))


def test_a_mask_that_was_not_expanded():
    (warning,) = warned(lambda scores, mask: scores.masked_fill(mask, 0), "f32[b, 4, t, t]", "bool[b, t]")
    assert "b == t" in warning


@pytest.mark.parametrize(
    "fn", [lambda x: x.view(-1, 4), lambda x: x[:8] + torch.ones(8), lambda x: x * 2, lambda x: x.topk(5)]
)
def test_ordinary_constraints_are_no_warnings(fn):
    assert warned(fn, "f32[n]") == []


def test_a_loss_that_broadcasts_warns_as_eager_does():
    def loss(x, y):
        return F.mse_loss(x, y)

    with pytest.warns(UserWarning) as eager:
        loss(torch.ones(3, 1), torch.ones(3))
    with warnings.catch_warnings(record=True) as printed:
        warnings.simplefilter("always")
        (warning,) = warned(loss, "f32[n, 1]", "f32[n]")
    assert str(eager[0].message).split()[-6:] == warning.splitlines()[0].split()[-6:] and not printed
    assert warned(loss, "f32[n]", "f32[n]") == []


def test_a_warning_that_the_model_hides_or_a_deprecation_is_none():
    def quiet(x, y):
        warnings.warn("old", DeprecationWarning, stacklevel=1)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return F.mse_loss(x, y)

    with pytest.warns(DeprecationWarning):
        assert warned(quiet, "f32[n, 1]", "f32[n]") == []


def test_strict_turns_a_warning_into_status_1(cli):
    Path("net.py").write_text("def net(x, y): return x @ y\n")
    words = "check", "net.py:net", "--input", "f32[2,n]", "--input"
    assert [cli(*words, "f32[m,2]", *flags).exit_code for flags in ([], ["--strict"])] == [0, 1]
    assert cli(*words, "f32[n,2]", "--strict").exit_code == 0
    assert len(json.loads(cli(*words, "f32[m,2]", "--json").stdout)["warnings"]) == 1


class Pool(nn.Module):
    def __init__(self, axis):
        super().__init__()
        self.axis = axis

    def forward(
        self, x: Float[Tensor, "*batch seq width"], mask: Int[Tensor, "#seq"] | None = None
    ) -> Float[Tensor, "*batch width"]:
        return x.mean(self.axis)


@pytest.mark.parametrize(("axis", "count"), [(-2, 0), (-1, 1), (0, 1)])
def test_an_inner_modules_result_is_checked(axis, count):
    found = mt.check(nn.Sequential(nn.ReLU(), Pool(axis)), mt.spec("f32[a, b, t, 8]")).warnings
    assert len(found) == count and all("Pool.forward" in each and "x.mean" in each for each in found)


@pytest.mark.parametrize(("mask", "count"), [("i64[t]", 0), ("i64[1]", 0), ("i64[b]", 1), ("f32[t]", 1), ("i64[]", 1)])
def test_an_inner_modules_arguments_are_checked(mask, count):
    found = mt.check(lambda pool, x, mask: pool(x, mask), Pool(1), mt.spec("f32[b, t, 8]"), mt.spec(mask)).warnings
    assert len(found) == count and all("argument mask" in each for each in found)
