"""Targets with arguments and methods, nested inputs, and losses."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch

import metatensor as mt
from metatensor.torch import train_step

NET = """
import argparse, dataclasses, os
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--classes", type=int, default=5)
CLASSES = parser.parse_args().classes

@dataclasses.dataclass
class Config:
    width: int = 4

class Net(nn.Module):
    def __init__(self, config=Config(), heads=1, act=nn.ReLU, names=None):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, config.width * heads), act())
        self.head = nn.Linear(config.width * heads, CLASSES)
    def forward(self, x, pooled=False):
        y = self.head(self.body(x))
        return y.mean(0) if pooled else y
    def encode(self, x):
        return self.body(x)
    def predict(self, x):
        return self(x).softmax(-1)
    def learn(self, x):
        self(x).sum().backward()
        return self.head.weight.grad
    def delegate(self, x):
        return self.learn(x)
    def saliency(self, x):
        hidden = self.body(x)
        hidden.retain_grad()
        self.head(hidden).sum().backward()
        return hidden.grad
    def both_ways(self, x):
        self.backward = self.body
        return self.backward(x)[:, : 1 + torch.is_grad_enabled()]

def join(batch, levels, mode="rows"):
    assert type(levels) is list
    return torch.cat([batch["image"], *levels], dim=0 if mode == "rows" else 1)

def whole(model, x, y):
    return nn.functional.cross_entropy(model(x), y)

def criterion(logits, y):
    return nn.functional.cross_entropy(logits, y)
"""
ROWS = "--input", "f32[n,8]"


@pytest.fixture(autouse=True)
def net(tmp_path):
    (tmp_path / "net.py").write_text(NET)


def output_of(cli, *words):
    result = cli("check", *words, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["outputs"]["output"]


@pytest.mark.parametrize(
    ("target", "output"),
    [
        ("Net(Config(width=16), heads=2).encode", "float32[n, 32]"),
        ("Net(act=nn.GELU, names={'a': 1}).predict", "float32[n, 5]"),
        ("Net(heads=3).body", "float32[n, 12]"),
        ("Net.encode", "float32[n, 4]"),
        ("Net(heads=2).learn", "float32[5, 8]"),
        ("Net(heads=2).delegate", "float32[5, 8]"),
        ("Net().saliency", "float32[n, 4]"),
        ("Net().both_ways", "float32[n, 1]"),
        ("nn.Linear(8, 3)", "float32[n, 3]"),
    ],
)
def test_a_target_takes_arguments_and_a_method(cli, target, output):
    assert output_of(cli, f"net.py:{target}", *ROWS) == output


@pytest.mark.parametrize(
    "target",
    [
        "Net(os.mkdir('made'))",
        "os.mkdir('made')",
        "Net(__import__('os').mkdir('made'))",
        "Net(2 + 2)",
        "Net(",
        "Net(**{})",
    ],
)
def test_the_text_is_never_evaluated(cli, target):
    assert cli("check", f"net.py:{target}", *ROWS).exit_code == 2
    assert not Path("made").exists()


def test_a_wrong_argument_or_method_is_named(cli):
    assert "'wide'" in cli("check", "net.py:Net(wide=1)", *ROWS).stderr
    assert "encode, predict" in cli("check", "net.py:Net().decode", *ROWS).stderr


def test_a_method_can_be_trained(cli):
    found = json.loads(cli("memory", "net.py:Net().encode", *ROWS, "--train", "--set", "n=1", "--json").stdout)
    assert found["by_kind"]["optimizer state"] == 2 * 4 * (8 * 4 + 4) + 2 * 4


def test_plain_arguments_and_nested_inputs(cli):
    assert output_of(cli, "net.py:Net", *ROWS, "--arg", "pooled=True") == "float32[5]"
    inputs = ["batch.image=f32[n,2]", "levels[1]=f32[n,3]", "levels.0=f32[n,4]"]
    words = [word for each in inputs for word in ("--input", each)]
    assert output_of(cli, "net.py:join", *words, "--arg", "mode=columns") == "float32[n, 9]"
    assert "no item 0" in cli("check", "net.py:join", *words[:4]).stderr


@pytest.mark.parametrize("labels", ["i64[n]", "y=i64[n]"])
@pytest.mark.parametrize("loss", ["whole", "net.py:criterion", "cross_entropy", "CrossEntropyLoss(ignore_index=7)"])
def test_each_way_to_name_a_loss_gives_the_same_step(cli, monkeypatch, loss, labels):
    words = "--input", labels, "--train", "--loss", loss, "--set", "n=4096", "--json"
    found = json.loads(cli("memory", "net.py:Net", *ROWS, *words).stdout)
    monkeypatch.setattr("sys.argv", ["net.py"])
    names = runpy.run_path("net.py")
    step = train_step(names["Net"](), loss=names["whole"])
    assert found["peak"] == mt.estimate_memory(step, mt.spec("f32[n,8]"), mt.spec("i64[n]")).at(n=4096).peak


def test_a_loss_without_its_labels_says_so(cli):
    result = cli("memory", "net.py:Net", *ROWS, "--train", "--loss", "cross_entropy")
    assert result.exit_code == 2 and "--input" in result.stderr


@pytest.mark.parametrize(
    ("packages", "statement", "folder"),
    [
        (["src/lib", "src/lib/models"], "from ..settings import WIDTH", "src/lib"),
        (["src/lib", "src/lib/models"], "from lib.settings import WIDTH", "src/lib"),
        ([], "from ..settings import WIDTH", "src/lib"),
        ([], "from settings import WIDTH", "src/lib/models"),
        ([], "from settings import WIDTH", "."),
    ],
)
def test_a_file_imports_from_its_package_and_from_the_working_folder(cli, packages, statement, folder):
    Path("src/lib/models").mkdir(parents=True)
    for package in packages:
        Path(package, "__init__.py").write_text("from .wide import model" if package.endswith("models") else "")
    Path(folder, "settings.py").write_text("WIDTH = 7")
    Path("src/lib/models/wide.py").write_text(f"import torch\n{statement}\nmodel = torch.nn.Linear(8, WIDTH)")
    try:
        result = cli("check", "src/lib/models/wide.py:model", *ROWS)
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] in ("lib", "settings", "wide")]:
            del sys.modules[name]
    assert result.exit_code == 0 and "float32[n, 7]" in result.stdout


def test_a_file_that_needs_nothing_of_its_package_runs_without_it(cli):
    Path("heavy").mkdir()
    Path("heavy/__init__.py").write_text("import not_installed")
    Path("heavy/light.py").write_text("def double(x): return 2 * x")
    assert cli("check", "heavy/light.py:double", *ROWS).exit_code == 0


@pytest.mark.parametrize(
    ("target", "advice"),
    [
        ("net.py", "as in net.py:Net. It has: join, whole, criterion, Config, Net"),
        ("best.ckpt", "a file of weights"),
        ("openai-community/gpt2", "write hf:openai-community/gpt2"),
        ("configured.py:Model", "Model(config=Config(width=...), heads=...)"),
    ],
)
def test_a_target_that_names_no_model_is_told_what_to_write(cli, target, advice):
    Path("configured.py").write_text(
        "import dataclasses\n@dataclasses.dataclass\nclass Config:\n width: int\n depth: int = 2\n"
        "class Model:\n def __init__(self, config: 'Config', heads): ..."
    )
    result = cli("check", target)
    assert result.exit_code == 2 and advice in result.stderr


PICKS_ITS_DEVICE = """
import torch
from torch import nn

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    print("on", torch.cuda.get_device_name(0))
mixed = torch.autocast(device.type, torch.bfloat16)
ones = torch.ones(8)
shift = ones.to(device).view(1, 8) * 2
scale = torch.ones(8, device=device)
fetched = scale.to("cpu")
teacher = nn.Linear(8, 8).to(device=device)
torch.save(teacher.state_dict(), "teacher.pt")
teacher.load_state_dict(torch.load("teacher.pt", map_location=device))

class Net(nn.Linear):
    def forward(self, x):
        y = teacher(super().forward(x + torch.zeros(8).to(device))) * scale + shift
        with mixed:
            return teacher(y)

class Forgetful(nn.Linear):
    def forward(self, x):
        return x + (ones + fetched)
"""


@pytest.mark.parametrize("options", [["--gpu", "t4"], ["--device", "cuda"], []])
def test_a_file_that_picks_its_device_on_import_sees_the_card(cli, options):
    Path("picks.py").write_text(PICKS_ITS_DEVICE)
    result = cli("check", "picks.py:Net(8, 8)", *options)
    assert result.exit_code == 0, result.output
    assert ("@cuda" in result.stdout) == ("on " in result.stderr) == bool(options)
    assert "output  bfloat16[" in result.stdout
    assert torch.load("teacher.pt")["weight"].abs().sum() > 0
    forgetful = cli("check", "picks.py:Forgetful(8, 8)", *ROWS, *options)
    assert forgetful.exit_code == bool(options) == ("float32[n, 8]@cuda:0\n  other" in forgetful.stdout)


SETS_THE_DEFAULT = """
import torch
torch.{}
made = torch.ones(8)
assert torch.get_default_device().type == made.device.type == "cuda" and made.sum().item() == 8
on_host = torch.ones(8, device="cpu")
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.plain = torch.ones(8)
    def forward(self, x): return super().forward(x) + self.plain + made + torch.arange(x.shape[0])[:, None]
def f(x): return x @ torch.ones(8, 8) + made + torch.tensor([1.0] * 8)
def mixed(x): return x + on_host
"""


@pytest.mark.parametrize("call", ["set_default_tensor_type(torch.cuda.FloatTensor)", "set_default_device('cuda')"])
def test_a_file_may_make_the_card_the_default_device(cli, call):
    Path("default.py").write_text(SETS_THE_DEFAULT.format(call))
    for command in ("check", "default.py:f"), ("check", "default.py:Net", *ROWS, "--train"):
        result = cli(*command, "--gpu", "t4")
        assert result.exit_code == 0 and "real GPU" not in result.stdout, result.output
    assert "DeviceError" in cli("check", "default.py:mixed", *ROWS, "--gpu", "t4").stdout
    assert torch.ones(1).is_cpu


HOLDS_TENSORS = """
import dataclasses, torch
def new(): return torch.ones(8).cuda()
@dataclasses.dataclass(frozen=True)
class Stats:
    mean: torch.Tensor
    scale = new()
def shifter(by): return lambda x: x + by
with torch.device("cuda"):
    inside = torch.ones(8)
listed, table, stats, shift = [new(), new()], {"a": (new(),)}, Stats(new()), shifter(new())
layers = [torch.nn.Linear(8, 8).cuda(), torch.nn.BatchNorm1d(8, affine=False).cuda().eval()]
layers[0].extra = new()
derived = [torch.stack(listed).max(0).values, torch.zeros(8, device=listed[0].device)]
def f(x, default=new()):
    x = layers[1](layers[0](shift(x))) + layers[0].extra + default + inside
    return x + sum(listed) + table["a"][0] + stats.mean * Stats.scale + sum(derived)
"""


def test_tensors_that_were_sent_to_the_card_are_there_whatever_holds_them(cli):
    Path("holds.py").write_text(HOLDS_TENSORS)
    result = cli("check", "holds.py:f", *ROWS, "--gpu", "t4")
    assert result.exit_code == 0 and "real GPU" not in result.stdout, result.output


def test_a_file_that_needs_a_real_card_on_import_is_told_of_none(cli):
    Path("seeded.py").write_text(
        "import torch\nif torch.cuda.is_available(): torch.cuda.Stream()\n"
        "two = torch.tensor(2)\ndef f(x): return two * x"
    )
    result = cli("check", "seeded.py:f", *ROWS, "--gpu", "t4")
    assert result.exit_code == 0 and "On import, seeded.py:2 needs a real GPU" in result.stdout


def test_lazy_layers_are_built_and_follow_the_options(cli):
    Path("lazy.py").write_text(
        "from torch import nn\n"
        "def make(): return nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Linear(4, 2))"
    )
    options = *ROWS, "--train", "--gpu", "t4", "--dtype", "float16", "--set", "n=2", "--json"
    data = json.loads(cli("memory", "lazy.py:make", *options).stdout)
    eager = runpy.run_path("lazy.py")["make"]().half()
    eager(torch.ones(2, 8).half())
    nbytes = sum(parameter.nbytes for parameter in eager.parameters())
    assert (data["by_kind"]["parameters"], data["by_kind"]["optimizer state"]) == (nbytes, 2 * nbytes)
