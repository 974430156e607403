"""A fault is what eager raises too. What we or a missing driver cause is undecided, whoever catches it."""

from concurrent.futures import Future
from contextlib import suppress

import pytest
import torch
import torchmetrics
from torch import nn

import metatensor as mt
from metatensor.torch import function, train_step
from metatensor.torch.engine import overrides
from metatensor.torch.patches import patcher as patches
from metatensor.tracing.dispatch import Recorder

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = mt.spec("float32[n, 4]")


def as_it_is(call):
    return call()


def raised_again(call):
    try:
        return call()
    except Exception:
        raise


def raised_from_none(call):
    try:
        return call()
    except Exception:
        raise ValueError("the step failed") from None


def in_a_group(call):
    try:
        return call()
    except Exception as error:
        errors = [error]
    raise ExceptionGroup("some steps failed", errors)


def through_a_future(call):
    future = Future()
    try:
        return call()
    except Exception as error:
        future.set_exception(error)
    return future.result()


def swallowed(call):
    try:
        return call()
    except Exception:
        return None


def suppressed(call):
    with suppress(Exception):
        return call()


RAISERS = [as_it_is, raised_again, raised_from_none, in_a_group, through_a_future]


@pytest.mark.parametrize("handler", [*RAISERS, swallowed, suppressed])
def test_a_bug_in_dispatch_is_ours(monkeypatch, handler):
    # Dispatch fails on this in its own frame.
    monkeypatch.setattr(Recorder, "_resolve", lambda *_: None)
    report = mt.check(function(lambda x: handler(x.sin)), ROWS)
    assert report.verdict == "undecided" and "metatensor itself failed" in str(report)


@pytest.mark.parametrize("handler", [*RAISERS, swallowed])
def test_a_setup_that_fails_during_the_call_is_ours(handler):
    def setup(undo):
        torch.ops.aten.dropped_in_this_release  # noqa: B018

    report = mt.check(function(lambda x: handler(lambda: patches.PATCHER.add_setup(setup))), ROWS)
    assert report.verdict == "undecided" and "metatensor itself failed" in str(report)


def test_an_operator_that_pytorch_dropped_is_no_fault_of_the_model(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(overrides, "_composites", dict(overrides._composites))
        overrides.composite("dropped_in_this_release", always=True)(print)
        report = mt.check(nn.Linear(4, 2), ROWS)
    assert report.ok


@pytest.mark.parametrize("handler", RAISERS)
@pytest.mark.parametrize(
    "error", [RuntimeError("0 active drivers ([])"), OSError("libcuda.so.1: cannot open shared object file")], ids=str
)
def test_a_missing_driver_is_undecided(handler, error):
    def ask_the_driver():
        raise type(error)(*error.args)

    report = mt.check(function(lambda x: handler(ask_the_driver)), ROWS)
    assert report.verdict == "undecided" and "needs a real GPU" in str(report)


@pytest.mark.parametrize("handler", RAISERS)
def test_the_models_own_error_stays_a_fault(handler):
    assert mt.check(function(lambda x: handler(lambda: x @ torch.ones(5, 2))), ROWS).verdict == "fault"


def twice(layer, x):
    loss = layer(x)[0].sum()
    loss.backward()
    loss.backward()


def changes_a_saved_weight(layer, x):
    loss = layer(x)[0].sum()
    layer.weight_hh_l0.detach().add_(1)
    loss.backward()


# Errors of eager's that arise in a frame of ours.
EAGER_ERRORS = {
    "a second backward pass": twice,
    "a saved weight that changed": changes_a_saved_weight,
    "a state without its cell": lambda layer, x: layer(x, (torch.zeros(1, 3),)),
    "a state of too few layers": lambda layer, x: layer(x, (torch.zeros(0, 3),) * 2),
    "data that is no tensor": lambda layer, x: setattr(x, "data", 3),
    "a copy of no leaf": lambda layer, x: __import__("copy").deepcopy(layer(x)[0]),
    "a device that is no device": lambda layer, x: x.to("gpu"),
    "a type that is none": lambda layer, x: x.type("torch.Float"),
    "a legacy type that is none": lambda layer, x: x.type("torch.cuda.Float"),
    "a string for an index": lambda layer, x: x["first"],
    "too many indices": lambda layer, x: x[0, 0, 0],
    "the length of a number": lambda layer, x: len(x.sum()),
    "the truth of many": lambda layer, x: bool(x),
    "a number of many": lambda layer, x: float(x),
    "a list of a ragged size": lambda layer, x: x.new_tensor([[1], [2, 3]]),
    "attention without values": lambda layer, x: nn.functional.scaled_dot_product_attention(x, x, None),
    "a pool without a size": lambda layer, x: nn.functional.max_pool1d(x, None),
    "a window that is a float": lambda layer, x: nn.functional.avg_pool1d(x, 1.5),
    "a split into text": lambda layer, x: x.split("2"),
    "a format for a matrix": lambda layer, x: x.sum(0).view(2, 2).numpy(1),
    "the root of a negative size": lambda layer, x: __import__("math").sqrt(-4),
    "a linear layer on a list": lambda layer, x: nn.Linear(4, 2)([x]),
    "packing without lengths": lambda layer, x: nn.utils.rnn.pack_padded_sequence(x[None], []),
}


@pytest.mark.parametrize("name", EAGER_ERRORS)
def test_eagers_error_in_our_frame_is_a_fault(name):
    model = EAGER_ERRORS[name]
    with pytest.raises((RuntimeError, TypeError, ValueError, IndexError)):
        model(nn.LSTM(4, 3), torch.randn(2, 4))
    report = mt.check(function(model), nn.LSTM(4, 3), ROWS)
    assert report.verdict == "fault", str(report)


class WithMetrics(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.mean = nn.Linear(4, 3), torchmetrics.MeanMetric()

    def forward(self, x):
        loss = self.layer(x).square().mean()
        self.mean(loss.detach())
        return loss


def test_a_metric_in_the_model_is_traced_and_left_as_it_was():
    model = WithMetrics()
    assert mt.check(model, ROWS).ok and mt.check(function(lambda x: model(x)), ROWS).ok
    assert mt.estimate_memory(train_step(model), ROWS).at(n=8).by_kind["parameters"] == 15 * 4
    assert model.mean.update_count == 0 and type(model.mean.weight) is torch.Tensor
