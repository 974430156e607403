"""One rank's memory: against real runs over gloo, and on a modelled GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

import metatensor as mt
from metatensor.torch import decode_step, fake_mode, train_step
from tests.torch.real_ranks import CASES, ROWS, TOKENS, WIDTH, llama, network

pytestmark = pytest.mark.filterwarnings("ignore")
IDS = mt.spec("int64[batch, seq]@cuda")


def estimate(name):
    if name == "llama":
        step = train_step(llama(), **CASES[name])
        return mt.estimate_memory(step, mt.spec("int64[b, s]")).at(b=TOKENS[0], s=TOKENS[1]).peak
    return mt.estimate_memory(train_step(network(), **CASES[name]), mt.spec(f"f32[n, {WIDTH}]")).at(n=ROWS).peak


def test_the_fullest_ranks_peak_is_that_of_a_real_run(tmp_path):
    command = [sys.executable, "-m", "tests.torch.real_ranks", tmp_path]
    run = subprocess.run(command, cwd=Path(__file__).parents[3], stdout=subprocess.PIPE, check=True)
    real = {name: max(peaks) for name, peaks in json.loads(run.stdout.splitlines()[-1]).items()}
    assert {name: estimate(name) for name in CASES} == pytest.approx(real, rel=0.001)
    assert not dist.is_initialized()


def on_gpu(build):
    with fake_mode():
        return build().cuda()


def gpt2_at(**options):
    model = on_gpu(lambda: GPT2LMHeadModel(GPT2Config(n_layer=2)))
    with mt.gpu("h100"):
        return mt.estimate_memory(train_step(model, **options), IDS).at(batch=8, seq=1024)


@pytest.mark.parametrize("autocast", [False, True])
def test_sharding_never_raises_the_activations(autocast):
    alone = gpt2_at(autocast=autocast)
    for options in {}, {"zero": 1}, {"zero": 2}, {"offload": True}:
        sharded = gpt2_at(world_size=8, autocast=autocast, **options)
        assert 0 < sharded.by_kind["activations"] <= alone.by_kind["activations"]
        # ZeRO 1 adds DDP's buckets, and cannot split the state of the embedding, which is most of this model.
        assert sharded.peak < alone.peak or options == {"zero": 1}


def llama_at(**options):
    return mt.estimate_memory(train_step(on_gpu(llama), **options), IDS).at(batch=8, seq=512)


def test_splitting_layers_lowers_the_activations_and_each_group_has_nccls_buffers():
    alone, split, both = llama_at(), llama_at(tensor_parallel=2), llama_at(tensor_parallel=2, world_size=8)
    assert both.by_kind["activations"] <= split.by_kind["activations"] < alone.by_kind["activations"]
    assert both.by_kind["parameters"] == split.by_kind["parameters"] // 4
    nccl = [sum(each.nbytes for each in at.overheads if each.name == "NCCL buffers") for at in (alone, split, both)]
    assert nccl[0] == 0 < nccl[1] == nccl[2] / 2
    assert "NCCL buffers" in repr(split)


def test_a_split_model_decodes():
    def peak(ranks):
        step = decode_step(on_gpu(llama), tensor_parallel=ranks)
        return mt.estimate_memory(step, IDS).at(batch=8, seq=512).peak

    assert 0.5 < peak(2) / peak(1) < 0.9


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_offloading_moves_the_optimizer_to_the_host(zero):
    step = train_step(on_gpu(network), world_size=2, zero=zero, offload=True)
    at = mt.estimate_memory(step, mt.spec(f"f32[n, {WIDTH}]@cuda")).at(n=8)
    share = sum(each.nbytes for each in network().parameters()) / 2
    # Weights, gradients and AdamW's two moments, and the temporaries of one tensor's update.
    assert 4 <= at.by_device["cpu"] / share < 5
    assert at.by_kind["optimizer state"] == 0
    assert "peak of each device" in repr(at)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (network, {"world_size": 3, "tensor_parallel": 2}, "multiple of the 2"),
        (network, {"world_size": 2, "parallel": "ddp", "zero": 3}, "goes with ZeRO 1"),
        (network, {"zero": 4}, "1, 2 or 3"),
        (network, {"offload": True}, "not on a GPU"),
        (network, {"tensor_parallel": 3}, "cannot share the 512 output features"),
        (lambda: torch.nn.Linear(WIDTH, 4), {"tensor_parallel": 2}, "has no plan"),
    ],
)
def test_ranks_that_cannot_be_are_refused_with_the_cause(build, options, message):
    with pytest.raises(mt.MetaTensorError, match=message):
        mt.estimate_memory(train_step(build(), **options), mt.spec(f"f32[n, {WIDTH}]"))
    assert not dist.is_initialized()
