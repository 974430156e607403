"""Real training on several ranks, over gloo on loopback. As a program, it prints each rank's peaks as JSON."""

import json
import multiprocessing
import sys
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.distributed import DistributedConfig

from tests.gloo_oracle import join_group, wait_for_the_worker
from tests.memory_oracle import real_peak

# The arguments of `train_step` for each case. "llama" is a transformers model, and the others are `network()`.
CASES = {
    "fsdp": {"world_size": 2},
    "fsdp with autocast": {"world_size": 2, "autocast": True},
    "ddp": {"world_size": 2, "parallel": "ddp"},
    "zero 1": {"world_size": 2, "zero": 1},
    "zero 2": {"world_size": 2, "zero": 2},
    "tensor": {"world_size": 2, "tensor_parallel": 2},
    "tensor and fsdp": {"world_size": 4, "tensor_parallel": 2},
    "llama": {"world_size": 2, "tensor_parallel": 2},
}
ROWS, WIDTH, TOKENS = 256, 128, (2, 64)


def network():
    model = nn.Sequential(*[nn.Sequential(nn.Linear(WIDTH, 512), nn.GELU(), nn.Linear(512, WIDTH)) for _ in range(4)])
    model._tp_plan = {"*.0": "colwise", "*.2": "rowwise"}
    return model


def llama():
    sizes = {"hidden_size": 128, "intermediate_size": 512, "vocab_size": 1024, "num_hidden_layers": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2))


def finish_dtensors_collectives_at_once(group):
    def finished(tensor):
        wait_for_the_worker(group)
        return _functional_collectives.wait_tensor(tensor)

    _functional_collectives._maybe_wrap_tensor = finished


def train(loss, optimizer):
    for _ in range(3):
        loss().backward()
        # DDP replaces its buckets after the first step, and the worker must not hold the old ones then.
        wait_for_the_worker()
        optimizer.step()
        optimizer.zero_grad()


def train_network(x, world_size, parallel="fsdp", zero=None, tensor_parallel=1, autocast=False):
    model, optimizer = network(), torch.optim.AdamW
    mesh = dist.init_device_mesh("cpu", (world_size // tensor_parallel, tensor_parallel), mesh_dim_names=("dp", "tp"))
    if tensor_parallel > 1:
        finish_dtensors_collectives_at_once(mesh["tp"].get_group())
        parallelize_module(model, mesh["tp"], {"*.0": ColwiseParallel(), "*.2": RowwiseParallel()}, src_data_rank=None)
    if parallel == "ddp" or zero == 1:
        model = nn.parallel.DistributedDataParallel(model)
    elif world_size > tensor_parallel:
        policy = MixedPrecisionPolicy(*[torch.bfloat16, torch.float32] if autocast else [], cast_forward_inputs=False)
        for unit in (*model, model):
            fully_shard(unit, mesh=mesh["dp"], reshard_after_forward=False if zero == 2 else None, mp_policy=policy)
    if zero == 1:
        optimizer = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW)

    def loss():
        with torch.autocast("cpu", enabled=autocast):
            return model(x).square().mean()

    train(loss, optimizer(model.parameters()))


def llamas_peak(folder):
    """transformers splits the checkpoint itself, as it loads it."""
    model = LlamaForCausalLM.from_pretrained(f"{folder}/llama", distributed_config=DistributedConfig(tp_size=2)).train()
    (mesh,) = {each.device_mesh for each in model.parameters() if isinstance(each, DTensor)}
    finish_dtensors_collectives_at_once(mesh.get_group())
    ids, optimizer = torch.ones(TOKENS, dtype=torch.int64), torch.optim.AdamW(model.parameters())
    held = [each.to_local() if isinstance(each, DTensor) else each for each in model.parameters()]
    weights = sum(each.nbytes for each in (*held, *model.buffers(), ids))
    return weights + real_peak(train, lambda: model(ids, labels=ids).loss, optimizer)


def peaks_of_rank(rank, world_size, folder):
    join_group(init_method=f"file://{folder}/{world_size}", rank=rank, world_size=world_size)
    peaks = {}
    for name, options in CASES.items():
        if options["world_size"] == world_size and name == "llama":
            peaks[name] = llamas_peak(folder)
        elif options["world_size"] == world_size:
            peaks[name] = real_peak(partial(train_network, **options), torch.ones(ROWS, WIDTH))
    dist.destroy_process_group()
    return peaks


def main(folder):
    # A forked process cannot use its parent's threads. Forking spares each rank the imports.
    torch.set_num_threads(1)
    llama().save_pretrained(f"{folder}/llama")
    peaks = {}
    for world_size in 2, 4:
        with multiprocessing.get_context("fork").Pool(world_size) as pool:
            work = pool.map_async(partial(peaks_of_rank, world_size=world_size, folder=folder), range(world_size), 1)
            ranks = work.get(timeout=200)
        peaks |= {name: [each[name] for each in ranks] for name in ranks[0]}
    print(json.dumps(peaks))


if __name__ == "__main__":
    main(*sys.argv[1:])
