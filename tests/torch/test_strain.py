"""Tracing leaves no mark, also in threads, after errors and at its limits."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import transformers as hf
from torch import nn

import metatensor as mt
from metatensor.torch import fake_mode, function, train_step

IMAGES = mt.spec("float32[batch, 3, 8, 8]")


def convnet(width=4):
    return nn.Sequential(
        nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.Dropout(), nn.Upsample(scale_factor=2), nn.Flatten()
    )


def surroundings(model):
    modes = (torch.is_grad_enabled(), torch._C._len_torch_dispatch_stack(), torch.get_default_dtype(), torch.tensor)
    gradients = [each.grad for each in model.parameters()]
    return (
        modes,
        gradients,
        torch.get_rng_state().tolist(),
        {name: each.tolist() for name, each in model.state_dict().items()},
        type(torch.ones(1)),
    )


@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
def test_a_closed_over_model_and_optimizer_stay_as_they_were(error):
    model = convnet()
    optimizer, before = torch.optim.Adam(model.parameters()), surroundings(model)

    def step(x):
        torch.manual_seed(5)
        model.cache = model(x)
        model.cache.sum().backward()
        optimizer.step()
        torch.set_grad_enabled(False)
        if error:
            raise error

    with pytest.raises(error) if error else nullcontext():
        mt.trace(function(step), IMAGES)
    assert surroundings(model) == before and not optimizer.state and not hasattr(model, "cache")


def test_an_interrupt_at_any_operator_leaves_no_mark():
    model = convnet()
    before, interrupted = surroundings(model), 0

    def interrupt_at(count):
        calls = iter(range(count))

        def watch(frame, event, _):
            if frame.f_code.co_name == "dispatch" and next(calls, None) is None:
                raise KeyboardInterrupt

        return watch

    for count in range(0, 120, 3):
        sys.settrace(interrupt_at(count))
        try:
            mt.trace(train_step(model), IMAGES)
        except KeyboardInterrupt:
            interrupted += 1
        finally:
            sys.settrace(None)
        assert surroundings(model) == before
    assert interrupted == 40


COMPILED_AFTERWARDS = """
import math, sys, torch, metatensor as mt
from metatensor.torch import train_step
assert "torch._dynamo" not in sys.modules
mt.trace(train_step(torch.nn.Linear(4, 4)), mt.spec("f32[n, 4]"))
def shift(x):
    return x + torch.tensor(1.0) + math.sqrt(x.shape[0]) + torch.cuda.is_available()
print(torch.equal(torch.compile(shift, backend="eager", fullgraph=True)(torch.ones(4)), shift(torch.ones(4))))
"""


def test_compiling_works_after_a_trace_that_imported_the_compiler():
    assert subprocess.check_output([sys.executable, "-c", COMPILED_AFTERWARDS], text=True).split() == ["True"]


def test_eight_threads_get_the_answers_that_one_does():
    models = [convnet(width) for width in range(1, 9)] * 3

    def answer(model):
        return str(mt.check(model, mt.spec("f32[batch, 3, height, 8]"))), mt.estimate_memory(
            train_step(model), IMAGES
        ).formula

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answer, models)) == list(map(answer, models))


def test_a_thousand_traces_leave_memory_flat():
    model, blocks = nn.Linear(4, 4), []
    for count in 250, 750:
        for _ in range(count):
            mt.trace(model, mt.spec("f32[n, 4]"))
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    # One object that each trace leaves behind would show.
    assert blocks[0] and blocks[1] - blocks[0] < 500


def test_modes_and_traces_nest():
    def outer(x):
        with fake_mode():
            inner = mt.trace(nn.Linear(3, 2), mt.spec("f32[m, 3]"))
        return x.new_zeros(inner.outputs.shape[1]) + 1

    with fake_mode(), fake_mode():
        assert mt.trace(function(outer), mt.spec("f32[n]")).outputs.shape == (2,)


def endless(x):
    while True:
        x = x + 1


def runaway(x):
    size = x.shape[0] + x.shape[1]
    while True:
        size = size * size + 1


@pytest.mark.parametrize(("loop", "limit"), [(endless, "operators"), (runaway, "formula_factors")])
def test_endless_work_stops_at_a_stated_limit(loop, limit):
    with mt.limits(operators=5000), pytest.raises(mt.UndecidedError, match=rf"limits\({limit}="):
        mt.trace(loop, mt.spec("f32[n, m]"))


def test_an_empty_cache_stays_empty():
    config = hf.LlamaConfig(
        vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    cache = hf.DynamicCache()
    assert mt.check(hf.LlamaForCausalLM(config), mt.spec("int64[batch, seq]"), None, None, cache).ok
    assert cache.get_seq_length() == 0


SEVENTY_BILLION = """
import resource, torch, metatensor as mt
from metatensor.torch import fake_mode, function
from transformers import LlamaConfig, LlamaForCausalLM
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
with fake_mode():
    sizes = dict(hidden_size=8192, intermediate_size=28672, num_attention_heads=64, num_key_value_heads=8)
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=80, vocab_size=128256))
step = function(lambda model, x: model(x, labels=x).loss.backward())
program = mt.trace(step, model, mt.spec("int64[batch, seq]"))
print(model.num_parameters(), (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in KiB only on Linux")
def test_a_70b_model_traces_in_under_200_megabytes():
    parameters, megabytes = map(int, subprocess.check_output([sys.executable, "-c", SEVENTY_BILLION]).split())
    assert parameters > 70e9 and megabytes < 190
