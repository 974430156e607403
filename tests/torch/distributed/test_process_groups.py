"""A user's own distributed code, traced as one rank."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import metatensor as mt
from metatensor.torch import function
from metatensor.torch.distributed.process_groups import fake_process_group

ON_GPU = mt.spec("f32[n, 64]@cuda")
WITHOUT_SENDING = {"src_data_rank": None} if torch.__version__ >= "2.7" else {}


def test_a_model_that_is_built_and_sharded_in_the_trace_trains_on_the_gpu():
    @function
    def train(x):
        with fake_process_group(4):
            model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Dropout(), nn.Linear(64, 64, bias=False))
            mesh = init_device_mesh("cuda", (4,))
            for unit in model[0], model[2], model:
                fully_shard(unit, mesh=mesh)
            weight = model[0].weight
            assert weight.is_cuda and weight.device == x.device and weight.to_local().shape == (16, 64)
            optimizer = torch.optim.AdamW(model.parameters())
            model(x).sum().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            dist.barrier()
            return optimizer.state[weight]["exp_avg"].to_local()

    hook = sys.excepthook
    program = mt.trace(train, ON_GPU)
    assert "float32[16, 64]@cuda" in repr(program)
    assert "native_dropout" in [node.operator for node in program.nodes]
    assert not dist.is_initialized() and sys.excepthook is hook


def test_dtensors_keep_sizes_symbolic_and_nccl_has_a_line_for_each_group_in_use():
    @function
    def gather(x, axes):
        with fake_process_group(8):
            mesh = init_device_mesh("cuda", (2, 4), mesh_dim_names=("data", "model"))
            for axis in axes:
                split = distribute_tensor(x, mesh[axis], [Shard(1)], **WITHOUT_SENDING)
                x = split.relu().redistribute(placements=[Replicate()]).to_local()
            return x

    def nccl(*axes):
        lines = mt.estimate_memory(gather, ON_GPU, axes).at(n=4).overheads
        return sum(each.nbytes for each in lines if "NCCL" in each.name)

    assert "-> float32[n, 64]@cuda" in repr(mt.trace(gather, ON_GPU, ["model"]))
    assert nccl() == 0 < nccl("model", "model") == nccl("data", "model") / 2


def test_a_process_has_only_one_group():
    with fake_process_group(2), pytest.raises(mt.UndecidedError, match="already"), fake_process_group(2):
        pass
