"""Data-parallel training under torchrun: `ddp`, `ddp-views`, `fsdp` or `fsdp1`."""

import os
import sys

import torch
from torch import distributed, nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.utils.data import DataLoader, DistributedSampler

has_gpu = torch.cuda.is_available()
distributed.init_process_group("nccl" if has_gpu else "gloo")
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpu else torch.device("cpu")
blocks = [nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)) for _ in range(6)]
model = nn.Sequential(*blocks).to(device)
if sys.argv[1] == "fsdp":
    for unit in (*blocks, model):
        fully_shard(unit)
elif sys.argv[1] == "fsdp1":
    model = FullyShardedDataParallel(model, auto_wrap_policy=CustomPolicy(blocks.__contains__), device_id=device)
else:
    views = sys.argv[1] == "ddp-views"
    model = nn.parallel.DistributedDataParallel(model, [device] if has_gpu else None, gradient_as_bucket_view=views)
optimizer = torch.optim.AdamW(model.parameters())
data = torch.randn(3072, 256)

for batch in DataLoader(data, batch_size=512, sampler=DistributedSampler(data)):
    loss = model(batch.to(device)).square().mean()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    total = loss.detach()
    distributed.all_reduce(total)
    print("loss", total.item() / distributed.get_world_size())
distributed.destroy_process_group()
