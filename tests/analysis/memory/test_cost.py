"""The FLOPs and the time of a step."""

import json
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers import LlamaConfig

import metatensor as mt
from metatensor.torch import fake_mode, function, train_step
from metatensor.workloads.quantization import config_named, quantize


def network(width=32):
    def block(inner):
        return nn.Sequential(nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width), nn.Tanh())

    return nn.Sequential(block(4 * width), block(width), block(width))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("accumulation", [1, 3])
def test_flops_are_those_of_one_real_step(checkpointing, accumulation):
    model = network()
    with FlopCounterMode(display=False) as counter:
        for _ in range(accumulation):
            x = torch.rand(10, 32)
            for block in model:
                x = checkpoint(block, x, use_reentrant=False) if checkpointing else block(x)
            x.square().mean().backward()
    step = train_step(model, checkpointing=checkpointing, accumulation=accumulation)
    assert mt.estimate_memory(step, mt.spec("f32[n, 32]")).at(n=10).flops == counter.get_total_flops()


def test_a_users_own_loop_counts_one_step_and_a_saved_one_too(tmp_path):
    def loop(model, x):
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            model(x).sum().backward()
            optimizer.step()

    model = network()
    with FlopCounterMode(display=False) as counter:
        model(torch.rand(10, 32)).sum().backward()
    mt.trace(loop, model, mt.spec("f32[n, 32]")).save(tmp_path / "loop.mtp")
    assert mt.estimate_memory(mt.load(tmp_path / "loop.mtp")).at(n=10).flops == counter.get_total_flops()


def test_a_bilinear_layer_counts_as_its_two_products():
    with FlopCounterMode(display=False) as counter:
        partial = torch.rand(7, 3) @ torch.rand(3, 5 * 4)
        partial.view(7, 5, 4) @ torch.rand(7, 4, 1)
    memory = mt.estimate_memory(nn.Bilinear(3, 4, 5), mt.spec("f32[n, 3]"), mt.spec("f32[n, 4]"))
    assert memory.at(n=7).flops == counter.get_total_flops()


def test_a_fourier_transform_counts_n_log_n():
    spectrum = function(lambda x: torch.fft.fft(x))
    assert mt.estimate_memory(spectrum, mt.spec("complex64[3, n]")).at(n=1024).flops == 3 * 5 * 1024 * 10
    assert "log2" in mt.check(spectrum, mt.spec("complex64[3, n]")).summary()


def seconds_of(call, spec, card="a100-80gb", **sizes):
    with mt.gpu(card):
        return mt.estimate_memory(function(call), mt.spec(spec)).at(**sizes).seconds


def test_a_call_takes_no_less_than_the_cards_rates_allow():
    # An A100 does at most 312 TFLOP/s in bfloat16, and moves 2,039 GB/s.
    assert 1 < seconds_of(lambda x: x @ x, "bf16[n, n]@cuda", n=8192) / (2 * 8192**3 / 312e12) < 1.6
    assert 1 < seconds_of(lambda x: x + 1, "bf16[n]@cuda", n=10**9) / (4e9 / 2039e9) < 1.4
    assert 1e-6 < seconds_of(lambda x: x + 1, "bf16[n]@cuda", n=8) < 1e-4
    assert seconds_of(lambda x: x + 1, "bf16[n]", n=8) is None


def test_a_card_without_rates_has_no_time(tmp_path):
    (tmp_path / "mine.toml").write_text('capability = "8.6"\nusable_gib = 8\n')
    assert seconds_of(lambda x: x + 1, "bf16[n]@cuda", tmp_path / "mine.toml", n=8) is None


def test_a_modules_time_includes_its_backward_pass():
    with fake_mode():
        model = network(4096).cuda()
    at = mt.estimate_memory(train_step(model, "sgd", accumulation=2), mt.spec("f32[n, 4096]@cuda")).at(n=8192)
    shares = at.seconds_by_module
    assert sum(shares.values()) == pytest.approx(at.seconds)
    # Three products of which each is four times as large; the first layer's input needs no gradient.
    assert shares["0.2"] / shares["1.2"] == pytest.approx(4, rel=0.15)
    assert shares["0.0"] / shares["0.2"] == pytest.approx(2 / 3, rel=0.15)
    assert at.throughput == {"samples": pytest.approx(2 * 8192 / at.seconds)}


def test_tf32_speeds_up_products_only_where_it_is_allowed(tmp_path):
    plain = seconds_of(lambda x: x @ x, "f32[n, n]@cuda", n=8192)
    torch.set_float32_matmul_precision("high")
    try:
        mt.trace(function(lambda x: x @ x), mt.spec("f32[n, n]@cuda")).save(tmp_path / "square.mtp")
    finally:
        torch.set_float32_matmul_precision("highest")
    # An A100 does 19.5 TFLOP/s in float32, and 156 in TF32.
    assert plain > 2 * 8192**3 / 19.5e12
    assert 1 < mt.estimate_memory(mt.load(tmp_path / "square.mtp")).at(n=8192).seconds / (2 * 8192**3 / 156e12) < 1.6


def test_causal_attention_takes_half_the_time_and_counts_all_its_flops():
    def at(is_causal):
        attend = function(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=is_causal))
        return mt.estimate_memory(attend, mt.spec("bf16[4, 32, n, 128]@cuda")).at(n=8192)

    causal, full = at(True), at(False)
    assert causal.flops == full.flops == 4 * 32 * 2 * (2 * 8192**2 * 128)
    assert causal.seconds / full.seconds == pytest.approx(0.5, abs=0.02)


def test_launches_hide_behind_a_long_kernel_unless_the_host_waits_for_it():
    def step(x, waits):
        total = (x @ x).sum(0)
        if waits:
            total.cpu()
        for _ in range(100):
            total = total + 1

    ahead, waiting = (seconds_of(partial(step, waits=each), "bf16[n, n]@cuda", n=8192) for each in (False, True))
    launches = seconds_of(partial(step, waits=False), "bf16[n, n]@cuda", n=8)
    assert launches / 2 < waiting - ahead < launches


def test_a_few_rows_read_only_their_own_experts():
    def experts(x):
        weights = x.new_empty(128, 4096, 4096)
        return F.grouped_mm(x, weights, offs=x.new_empty(128, dtype=torch.int32))

    few, many = (seconds_of(experts, "bf16[n, 4096]@cuda", "h100", n=each) for each in (8, 128))
    assert many / few == pytest.approx(16, rel=0.2)


@pytest.mark.parametrize(("parallel", "rounds"), [("ddp", 2), ("fsdp", 3)])
def test_ranks_wait_for_what_their_kernels_cannot_hide(parallel, rounds, tmp_path):
    with fake_mode():
        model = network(4096).cuda()
    with mt.gpu("rtx4090"):
        step = train_step(model, "sgd", world_size=4, parallel=parallel)
        mt.trace(step, mt.spec("f32[n, 4096]@cuda")).save(tmp_path / "step.mtp")
    memory = mt.estimate_memory(mt.load(tmp_path / "step.mtp"))
    # In each round, each of four ranks sends three quarters of the weights or gradients. PCIe 4 carries 31 GB/s.
    on_the_link = rounds * 3 / 4 * 4 * memory.parameter_count / 31e9
    assert 1 < memory.at(n=8).seconds_by_module["(waiting for other ranks)"] / on_the_link < 1.5
    assert "(waiting for other ranks)" not in memory.at(n=65536).seconds_by_module


@pytest.mark.parametrize("method", ["nf4", "awq"])
def test_unpacking_a_weight_takes_time_in_both_passes(method):
    def seconds(is_packed):
        with fake_mode():
            model = nn.Sequential(*[nn.Linear(8192, 8192, bias=False, dtype=torch.float16) for _ in range(3)])
            model[1].requires_grad_(False)
            if is_packed:
                inner = nn.Sequential(model[1])
                quantize(inner, config_named(method, inner), on_gpu=True, keep_dtype=True)
        step = train_step(model.cuda(), "sgd")
        # With fewer rows, bitsandbytes has a kernel that needs no unpacking.
        return mt.estimate_memory(step, mt.spec("f16[n, 8192]@cuda")).at(n=65).seconds

    # Each pass reads half a byte for a weight and writes two, at no more than 2,039 GB/s.
    assert 1 < (seconds(True) - seconds(False)) / (2 * 2.5 * 8192**2 / 2039e9) < 1.6


def test_the_8_bit_optimizer_goes_over_its_moments():
    with fake_mode():
        model = nn.Linear(8192, 8192, bias=False).cuda()
    at = mt.estimate_memory(train_step(model, "adamw8bit"), mt.spec("f32[n, 8192]@cuda")).at(n=2)
    # It reads a gradient, and reads and writes a weight and two moments of one byte.
    assert at.seconds_by_module["(optimizer and other code)"] > (4 + 2 * (4 + 2)) * 8192**2 / 2039e9


def test_the_output_has_the_time_its_rates_its_error_and_five_modules(cli):
    LlamaConfig(hidden_size=256, intermediate_size=512, num_hidden_layers=1, num_attention_heads=4).save_pretrained(".")
    command = "memory", "hf:.", "--gpu", "h100", "--set", "batch=4,seq=128"
    data, lines = json.loads(cli(*command, "--json").stdout), cli(*command, "--verbose").stdout.splitlines()
    assert data["throughput"] == pytest.approx({"samples": 4 / data["seconds"], "tokens": 512 / data["seconds"]})
    start = next(index for index, line in enumerate(lines) if line.startswith("time of a step, modelled for eager"))
    assert f"{data['throughput']['tokens']:,.0f} tokens/s" in lines[start]
    assert all(line.endswith(name) for line, name in zip(lines[start + 1 : start + 6], data["seconds_by_module"]))
    assert "whole models" in lines[start + 6]
