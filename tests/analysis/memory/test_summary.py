"""The tree of modules, and its FLOPs against PyTorch's counter."""

import json
import runpy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import metatensor as mt
from metatensor.analysis.memory.summary import summarize
from metatensor.api.program import graph_of
from metatensor.torch import train_step

pytestmark = pytest.mark.filterwarnings("ignore")


def test_the_summary_counts_flops_as_pytorch_does():
    from torch.utils.flop_counter import FlopCounterMode

    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, groups=1), nn.ConvTranspose2d(8, 4, 2, groups=2), nn.Flatten(), nn.Linear(4 * 49, 5)
    )
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(1, 3, 8, 8))
    root = mt.check(model, mt.spec("f32[batch, 3, 8, 8]")).summary().splitlines()[1]
    assert root.split()[-2:] == [
        f"{sum(each.numel() for each in model.parameters()):,}",
        f"{counter.get_total_flops()}*batch",
    ]


@pytest.mark.parametrize(
    "make", [lambda: nn.GRU(3, 4, 2, bidirectional=True), lambda: nn.RNN(3, 4), lambda: nn.LSTM(3, 4, proj_size=2)]
)
def test_the_summary_counts_the_flops_of_recurrent_layers(make):
    from torch.utils.flop_counter import FlopCounterMode

    model = make()
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(1, 2, 3))
    root = mt.check(model, mt.spec("f32[steps, 2, 3]")).summary().splitlines()[1]
    assert root.split()[-1] == f"{counter.get_total_flops()}*steps"


def test_the_summary_is_a_tree_with_containers_and_unused_modules(cli, tmp_path):
    (tmp_path / "tree.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.spare = nn.Linear(3, 3).requires_grad_(False)\n"
        "        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.BatchNorm1d(4)])\n"
        "    def forward(self, x): return self.layers[1](self.layers[0](self.layers[0](x)))\n"
    )
    words = "check", "tree.py:Net", "--input", "f32[2,4]", "--json"
    rows = {each["module"]: each for each in json.loads(cli(*words, "--summary").stdout)["summary"]}
    assert list(rows) == ["", "layers", "layers.0", "layers.1", "spare"]
    for path, module in runpy.run_path("tree.py")["Net"]().named_modules():
        assert rows[path]["type"] == type(module).__name__
        assert rows[path]["trainable"] == sum(each.numel() for each in module.parameters() if each.requires_grad)
        assert rows[path]["bytes"] == sum(each.nbytes for each in module.state_dict().values())
    assert rows[""]["flops"] == rows["layers"]["flops"] == 2 * (2 * 2 * 4 * 4)
    top = json.loads(cli(*words, "--depth", "1").stdout)["summary"]
    assert [each["module"] for each in top] == ["", "layers", "spare"]


def test_a_module_that_computes_nothing_keeps_its_place():
    model = nn.Sequential(nn.Dropout(0.0), nn.Linear(8, 8))
    _, _, first, second = mt.check(model, mt.spec("f32[batch, 8]")).summary().splitlines()
    assert "Dropout" in first and "Linear" in second


def test_a_training_steps_flops_include_each_modules_backward_pass():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(3, 4)).square().mean().backward()
    rows = summarize(graph_of(mt.trace(train_step(model, "sgd", steps=1), mt.spec("float32[3, 4]"))))
    assert rows[0].flops == counter.get_total_flops() == sum(each.flops for each in rows[1:])
