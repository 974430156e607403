"""Small distributed scripts, which also run on real gloo ranks."""

import textwrap

START = """\
import os, sys, json
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

has_gpu = torch.cuda.is_available()
device = "cuda" if has_gpu else "cpu"
dist.init_process_group("nccl" if has_gpu else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
if has_gpu:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
model = DistributedDataParallel(nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16)).to(device))
optimizer = torch.optim.SGD(model.parameters())

def step(rows=4):
    loss = model(torch.randn(rows, 16, device=device)).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()

"""


def script(body):
    return START + textwrap.dedent(body).lstrip("\n")


# By name: the script, and words of the fault.
HANGS = {
    "a reduction for logging": (
        """
        for _ in range(3):
            loss = step()
            if rank == 0:
                dist.all_reduce(loss)
        """,
        "rank 0 is in all_reduce of float32[1] at train.py:26",
    ),
    "a barrier now and then": (
        """
        for number in range(1, 300):
            step()
            if rank == 0 and number % 100 == 0:
                dist.barrier()
        """,
        "rank 0 is in barrier at train.py:26",
    ),
    "one batch fewer": (
        """
        for _ in range(300 - rank):
            step()
        dist.barrier()
        """,
        "300 times",
    ),
    "an uneven evaluation": (
        """
        step()
        with torch.no_grad():
            for _ in range(50 + rank):
                dist.all_reduce(model.module(torch.ones(4, 16, device=device)).sum())
        """,
        "51 times",
    ),
    "sizes that differ": ("dist.all_reduce(torch.zeros(4 + rank, device=device))", "float32[5]"),
    "an early exit": (
        """
        step()
        if rank:
            sys.exit()
        dist.barrier()
        """,
        "rank 1 has come to the script's end",
    ),
}
WORKING = {
    "logging, evaluation and saving on rank 0": """
        if os.path.exists("last.pt"):
            sys.exit()
        for epoch in range(12):
            for number in range(40):
                loss = step()
                if number % 15 == 0:
                    dist.all_reduce(loss)
                if rank == 0 and number % 7 == 0:
                    print(loss.item())
            if rank == 0:
                with torch.no_grad():
                    for _ in range(20):
                        model.module(torch.ones(2, 16, device=device))
                torch.save(model.state_dict(), "last.pt")
            dist.barrier()
        model.load_state_dict(torch.load("last.pt", map_location=device))
        """,
    "files from rank 0": """
        if rank:
            dist.barrier()
        else:
            os.makedirs("out/empty")
            with open("out/steps.json", "w") as file:
                json.dump(3, file)
            dist.barrier()
        open(f"out/empty/{rank}", "w").close()
        for _ in range(json.load(open("out/steps.json"))):
            step()
        """,
    "broadcasts from rank 0": """
        settings, more = [{"steps": 2} if rank == 0 else None], torch.tensor(0 if rank else 2, device=device)
        dist.broadcast_object_list(settings)
        dist.broadcast(more, 0)
        for _ in range(settings[0]["steps"] + int(more)):
            step()
        """,
    "early stopping by rank 0's metric": """
        for _ in range(5):
            loss = step()
            metric = loss.abs() + 1 if rank == 0 else torch.zeros_like(loss)
            dist.broadcast(metric, 0)
            if metric.item() > 0.5:
                break
        """,
    "polling for a file": """
        import time
        if rank == 0:
            open("ready", "w").close()
        while not os.path.exists("ready"):
            time.sleep(0.01)
        step()
        """,
    "a group without rank 0": """
        group = dist.new_group(list(range(1, ranks)))
        if rank:
            dist.all_reduce(step(), group=group)
        else:
            step()
        """,
}
# These work too, but one rank at a time cannot show it.
UNCERTAIN = {
    "an agreed number of steps": """
        steps = torch.tensor(2 + rank, device=device)
        dist.all_reduce(steps, dist.ReduceOp.MIN)
        for _ in range(int(steps)):
            step()
        """,
    "join": """
        with model.join():
            for _ in range(2 + rank):
                step()
        """,
}
