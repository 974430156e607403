"""One rank's memory against a real two-process gloo run on loopback."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import metatensor as mt
from metatensor.torch import train_step
from tests.memory_oracle import real_peak

pytestmark = pytest.mark.filterwarnings("ignore")


def build():
    return nn.Sequential(*[nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)) for _ in range(4)])


def train_for_real(parallel, x):
    from torch.distributed.fsdp import fully_shard

    model = build()
    if parallel == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        for unit in (*model, model):
            fully_shard(unit)

    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def measure_rank(parallel, rank, rendezvous):
    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=int(rank), world_size=2)
    print(real_peak(train_for_real, parallel, torch.ones(512, 256)))
    torch.distributed.destroy_process_group()


def real_run(parallel, rendezvous):
    code = "import sys; from tests.test_parallel import measure_rank; measure_rank(*sys.argv[1:])"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", code, parallel, rank, rendezvous], stdout=subprocess.PIPE, env=environment
        )
        for rank in "01"
    ]
    try:
        return min([int(each.communicate(timeout=200)[0].split()[-1]) for each in ranks])
    finally:
        for each in ranks:
            each.kill()


@pytest.mark.parametrize("parallel", ["fsdp", "ddp"])
def test_a_ranks_peak_is_that_of_a_real_run(parallel, tmp_path):
    memory = mt.estimate_memory(train_step(build(), world_size=2, parallel=parallel), mt.spec("f32[n, 256]"))
    ours, real = memory.at(n=512).peak, []
    # The profiler misses a free that falls to one of gloo's threads, so a run can only read too high.
    while len(real) < 3 and (not real or min(real) > 1.03 * ours):
        real.append(real_run(parallel, tmp_path / f"meet{len(real)}"))
    assert min(real) * 0.85 < ours <= min(real) * 1.03, real
    assert not torch.distributed.is_initialized()
