"""Each remedy is checked by making the change that it names."""

import json
from pathlib import Path

import pytest

START = """
import os, sys
change = sys.argv[1:]
if "fragmentation" in change:
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
block = lambda width: nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
"""
VALIDATION = """
model = nn.Sequential(block(256), block(256)).cuda().eval()
with torch.set_grad_enabled(not change):
    print(sum(model(torch.zeros(4096, 256, device="cuda")).square().mean() for _ in range(500)).item())
"""
GATHERING = """
model, kept = nn.Linear(64, 4096).cuda().eval(), []
with torch.no_grad():
    for _ in range(300):
        logits = model(torch.zeros(1024, 64, device="cuda"))
        kept.append(logits.cpu() if change else logits)
    everything = torch.cat(kept)
del kept, everything
model.train()(torch.zeros(8, 64, device="cuda")).sum().backward()
"""
LOGITS = """
body, head = block(128).cuda(), nn.Linear(128, 32000).cuda()
loss = lambda hidden, labels: F.cross_entropy(head(hidden), labels, reduction="sum")
for _ in range(2):
    hidden, labels = body(torch.zeros(16384, 128, device="cuda")), torch.zeros(16384, device="cuda").long()
    chunks = zip(hidden.chunk(8), labels.chunk(8))
    parts = [checkpoint(loss, *pair, use_reentrant=False) for pair in chunks] if change else [loss(hidden, labels)]
    sum(parts).backward()
"""
BLOCKS = """
class Net(nn.ModuleList):
    def forward(self, x):
        for layer in self:
            x = checkpoint(layer, x, use_reentrant=False) if "activations" in change else layer(x)
        return x
model = Net([block(256) for _ in range(12)]).cuda()
for _ in range(2):
    model(torch.zeros(32768 if "batch" in change else 65536, 256, device="cuda")).sum().backward()
"""
OPTIMIZER = """
from metatensor.torch.steps.optimizers import find_optimizer
model = nn.Sequential(*[block(4096) for _ in range(4)]).cuda()
if "optimizer state" in change:
    optimizer = find_optimizer("adamw8bit")(model.parameters())
else:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True if change else None)
for _ in range(3):
    model(torch.zeros(8, 4096, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
JOINING = GATHERING.replace("kept.append(", "kept[:] = [torch.cat([*kept, ").replace("else logits)", "else logits])]")
COPIES = """
model = nn.Sequential(*[block(1024) for _ in range(16)]).cuda()
model(torch.zeros(8, 1024, device="cuda"))
best = {name: weight.cpu() if change else weight.clone() for name, weight in model.state_dict().items()}
"""
GAPS = """
gib = lambda count: torch.empty(int(count * 2**30), dtype=torch.uint8, device="cuda")
large = gib(8)
del large
pin, larger = gib(0.1), gib(9)
"""


@pytest.mark.parametrize(
    ("source", "causes"),
    [
        (VALIDATION, ["no_grad"]),
        (GATHERING, ["predictions"]),
        (JOINING, ["predictions"]),
        (COPIES, ["copies"]),
        (LOGITS, ["logits", "batch"]),
        (BLOCKS, ["activations", "batch"]),
        (OPTIMIZER, ["optimizer state", "optimizer step"]),
    ],
    ids=lambda item: item[0] if isinstance(item, list) else "",
)
def test_a_remedy_frees_what_it_says(dry_run, source, causes):
    before = dry_run(START + source, "--budget", "1MiB")
    assert [remedy["cause"] for remedy in before["advice"]] == causes
    for remedy in before["advice"][: 1 if source is LOGITS else None]:
        after = dry_run(START + source, "--budget", "1MiB", arguments=[remedy["cause"]])
        assert remedy["freed"] == pytest.approx(before["peak"] - after["peak"], rel=0.03)
        assert remedy["file"].endswith("train.py")
        # A batch and a loss's chunks can be split again.
        assert remedy["cause"] in ("batch", "logits") or remedy["cause"] not in [
            other["cause"] for other in after["advice"]
        ]


def test_gaps_are_named_where_expandable_segments_would_fit(dry_run):
    before, after = (dry_run(START + GAPS, "--gpu", "t4", arguments=change) for change in ([], ["fragmentation"]))
    assert (before["fits"], after["fits"], after["advice"]) == (False, True, [])
    [remedy] = before["advice"]
    assert (remedy["cause"], remedy["freed"]) == ("fragmentation", before["cuda"]["total"] - after["cuda"]["total"])


def test_the_report_names_the_cause_and_its_line(dry_run):
    text = dry_run(START + VALIDATION, "--gpu", "t4", as_json=False).stdout
    assert "GiB: call the model under torch.no_grad()\n" in text
    assert "for a backward pass that never comes, most from train.py:13\n" in text


def test_memory_gives_advice_too(cli):
    Path("net.py").write_text("from torch import nn\nnet = nn.Linear(4096, 4096)")
    call = "memory", "net.py:net", "--input", "float32[8, 4096]", "--train", "--device", "cuda", "--budget", "1MiB"
    before, after = (json.loads(cli(*call, "--json", "--optimizer", name).stdout) for name in ("adamw", "adamw8bit"))
    assert before["advice"][0]["cause"] == "optimizer state"
    assert before["advice"][0]["freed"] == pytest.approx(before["peak"] - after["peak"], rel=0.01)
