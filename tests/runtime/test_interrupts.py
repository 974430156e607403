"""Ctrl-C arrives as KeyboardInterrupt wherever it lands, and leaves nothing on."""

import contextlib
import gc
import math
import signal
import sys

import pytest
import torch
from torch import nn

import metatensor as mt
from metatensor.torch import function

ROWS = mt.spec("float32[n, 4]")


@pytest.fixture(autouse=True)
def usual_handler():
    """A process that a shell starts in the background ignores Ctrl-C."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


def press():
    signal.raise_signal(signal.SIGINT)


def surroundings():
    modes = torch._C._len_torch_dispatch_stack(), torch.is_grad_enabled(), type(torch.ones(1))
    return modes, math.sqrt, gc.isenabled(), signal.getsignal(signal.SIGINT), sys.getprofile()


class PressesWhenFreed:
    def __del__(self):
        press()


def in_a_finalizer(x):
    PressesWhenFreed()
    while True:
        x = x + 1


def swallowed(x):
    with contextlib.suppress(KeyboardInterrupt):
        press()
    return x


def turned_into_an_error(x):
    try:
        press()
    except KeyboardInterrupt:
        raise RuntimeError("the model's own") from None


@pytest.mark.parametrize("model", [in_a_finalizer, swallowed, turned_into_an_error])
@pytest.mark.parametrize("entry", [mt.check, mt.trace, mt.estimate_memory])
def test_it_is_never_lost(entry, model):
    before = surroundings()
    with pytest.raises(KeyboardInterrupt):
        entry(function(model), ROWS)
    assert surroundings() == before


def test_it_may_land_in_any_call():
    model, before = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), surroundings()

    def calls_made(pressing_at):
        calls = 0

        def watch(frame, event, _):
            nonlocal calls
            calls += 1
            if calls == pressing_at:
                # As Python does. Raising the signal here would run its handler inside this function.
                signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

        earlier = sys.gettrace()
        sys.settrace(watch)
        try:
            return mt.trace(model, ROWS), calls
        finally:
            sys.settrace(earlier)

    mt.trace(model, ROWS)
    _, total = calls_made(None)
    for position in range(1, total * 9 // 10, total // 60):
        with pytest.raises(KeyboardInterrupt):
            calls_made(position)
        assert surroundings() == before
