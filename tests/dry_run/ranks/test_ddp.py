"""DDP's reducer, against the real one over gloo."""

import pytest
import torch.distributed as dist

SCRIPT = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.block = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        x = self.stem(x)
        for _ in range({uses}):
            x = checkpoint(self.block, x, use_reentrant={reentrant})
        return x

if not torch.distributed.is_initialized():
    torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(Net(), {options})
for _ in range(2):
    model(torch.ones(2, 4)).sum().backward()
"""


def is_refused_by_the_real_reducer(source, folder):
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), 1), rank=0, world_size=1)
    try:
        exec(source, {})
    except RuntimeError as error:
        assert "ready only once" in str(error)
        return True
    finally:
        dist.destroy_process_group()
    return False


@pytest.mark.parametrize(
    ("uses", "reentrant", "options"),
    [
        (1, True, ""),
        (2, True, ""),
        (2, True, "static_graph=True"),
        (1, True, "find_unused_parameters=True"),
        (2, False, "find_unused_parameters=True"),
        (0, False, "find_unused_parameters=True"),
    ],
)
def test_a_parameter_is_ready_twice_where_it_really_is(dry_run, tmp_path, monkeypatch, uses, reentrant, options):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    source = SCRIPT.format(uses=uses, reentrant=reentrant, options=options)
    answer, is_refused = (
        dry_run(source, "--device", "cpu", "--world-size", "1"),
        is_refused_by_the_real_reducer(source, tmp_path),
    )
    assert (answer["status"], "ready twice" in answer.get("error", "")) == (int(is_refused), is_refused)
