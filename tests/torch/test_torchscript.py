"""TorchScript modules and functions, against what PyTorch's own interpreter does with them."""

import io
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import metatensor as mt
from metatensor.torch import function, train_step
from tests.memory_oracle import real_peak

pytestmark = pytest.mark.filterwarnings("ignore")
SEQUENCES = mt.spec("float32[b, n, 8]")


class Pair(NamedTuple):
    values: Tensor
    sizes: tuple[int, int]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.norm = nn.Linear(8, 24), nn.LayerNorm(8)
        self.blocks = nn.ModuleList([nn.Linear(8, 8, bias=False), nn.GELU()])

    def forward(self, x, heads: int = 2):
        batch, length, width = x.shape
        q, k, v = self.qkv(x).view(batch, length, heads, 3 * width // heads).transpose(1, 2).chunk(3, -1)
        mask = torch.ones(length, length, dtype=torch.bool, device=x.device).tril()
        scores = (q @ k.transpose(-1, -2)).masked_fill(~mask, -1e9)
        x = (scores.softmax(-1) @ v).transpose(1, 2).reshape(batch * length, width)
        for block in self.blocks:
            x = block(x)
        return self.norm(x)


class Stateful(nn.Module):
    seen: list[int]

    def __init__(self):
        super().__init__()
        self.seen, self.calls, self.scale = [], 0, torch.full((8,), 2.0)

    @torch.jit.ignore
    def in_python(self, x: Tensor) -> Tensor:
        return x + self.scale

    def forward(self, x):
        self.calls += 1
        self.seen.append(x.size(1))
        with torch.no_grad():
            parts = {"mean": x.mean(1, keepdim=True) * torch.tensor([0.5], dtype=torch.float32)}
        joined = torch.cat([self.in_python(x), parts["mean"]], 1)
        return Pair(F.pad(joined, [0, len(self.seen) + self.calls]), (self.seen[-1], max(x.size(0), 2)))


def reloaded(scripted):
    file = io.BytesIO()
    torch.jit.save(scripted, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def closed_over(model):
    scripted = torch.jit.script(model)
    return function(lambda x: scripted(x))


FORMS = {
    "scripted": torch.jit.script,
    "traced": lambda model: torch.jit.trace(model, torch.randn(2, 3, 8)),
    "loaded": lambda model: reloaded(torch.jit.script(model)),
    "frozen": lambda model: torch.jit.freeze(torch.jit.script(model.eval())),
    "inside a module": lambda model: nn.Sequential(nn.Linear(8, 8), torch.jit.script(model)),
    "closed over": closed_over,
}


@pytest.mark.parametrize("form", FORMS)
def test_sizes_stay_free_and_values_are_eagers(form):
    model = FORMS[form](Attention())
    report = mt.check(model, SEQUENCES)
    assert report.ok and str(report.outputs.shape) == "(b*n, 8)", report
    x = torch.randn(3, 5, 8)
    np.testing.assert_allclose(mt.trace(model, SEQUENCES).run(x.numpy()), model(x).detach(), atol=1e-4)


def test_a_constraint_is_found_in_its_submodule():
    report = mt.check(torch.jit.script(nn.Sequential(Attention())), mt.spec("float32[b, n, width]"))
    assert (report.holds(b=2, n=3, width=8), report.holds(b=2, n=3, width=6)) == (True, False)
    assert "0.qkv (Linear)" in str(report)


def test_a_raise_in_the_code_limits_the_sizes():
    model = torch.jit.script(nn.BatchNorm1d(4))
    report = mt.check(model, mt.spec("float32[b, 4]"))
    assert (report.holds(b=1), report.holds(b=2), report.holds(b=999)) == (False, True, True)
    assert model.num_batches_tracked == 0


@pytest.mark.parametrize("is_copied", [True, False])
def test_state_changes_within_a_trace_only(is_copied):
    model = torch.jit.script(Stateful())
    twice = function(lambda module, x: (module(x), module(x))[1].values)
    if is_copied:
        shape = mt.check(twice, model, SEQUENCES).outputs.shape
    else:
        shape = mt.check(function(lambda x: twice(model, x)), SEQUENCES).outputs.shape
    assert (model.seen, model.calls) == ([], 0)
    assert str(shape) == "(b, n + 1, 12)" and twice(model, torch.randn(2, 3, 8)).shape == (2, 4, 12)


def test_a_script_function_is_a_target():
    @torch.jit.script
    def halves(x):
        if x.size(1) % 2 == 1:
            raise ValueError("{} is odd".format(x.size(1)))  # noqa: UP032
        for _ in range(2):
            x = x + 1
        return x.view(x.size(0), 2, -1)

    report = mt.check(halves, mt.spec("float32[b, n]"))
    assert [report.holds(b=3, n=n) for n in (4, 5, 1000, 1001)] == [True, False, True, False]


def test_what_the_interpreter_lacks_is_undecided():
    class Forks(nn.Module):
        def forward(self, x):
            return torch.jit.wait(torch.jit.fork(torch.neg, x))

    report = mt.check(torch.jit.script(Forks()), SEQUENCES)
    assert report.verdict == "undecided" and "TorchScript's prim::fork" in str(report)


def test_memory_is_that_of_pytorchs_interpreter():
    model, x = torch.jit.script(Attention()), torch.randn(4, 128, 8)
    with torch.no_grad(), torch.jit.optimized_execution(False):
        assert mt.estimate_memory(model, SEQUENCES).at(b=4, n=128).peak == pytest.approx(real_peak(model, x), rel=0.02)


def test_a_scripted_module_trains_on_a_gpu():
    with mt.torch.fake_mode():
        model = Attention().cuda()
    steps = [train_step(form(model), "adamw") for form in (torch.jit.script, lambda same: same)]
    found = [mt.estimate_memory(step, mt.spec("float32[b, n, 8]@cuda")).at(b=4, n=64).by_kind for step in steps]
    assert found[0]["parameters"] == found[1]["parameters"]
    assert found[0]["optimizer state"] == found[1]["optimizer state"] > 0


def test_a_file_loads_in_fake_mode_and_keeps_its_values():
    scripted, x = torch.jit.script(Attention()), torch.randn(2, 3, 8)
    file = scripted.save_to_buffer()
    with mt.torch.fake_mode():
        model, on_gpu = torch.jit.load(io.BytesIO(file)), torch.jit.load(io.BytesIO(file), "cuda")
    assert mt.check(on_gpu, mt.spec("float32[b, n, 8]@cuda")).ok
    np.testing.assert_allclose(mt.trace(model, SEQUENCES).run(x.numpy()), scripted(x).detach(), atol=1e-4)


def test_a_model_can_be_scripted_in_fake_mode():
    with mt.torch.fake_mode():
        model = torch.jit.script(nn.Sequential(nn.Linear(8, 5, bias=False), nn.AvgPool1d(2)))
    assert str(mt.check(model, SEQUENCES).outputs.shape) == "(b, n, 2)"


@pytest.mark.parametrize("compiled", ["script(net)", "trace(net, torch.randn(2, 8))"])
def test_the_command_line_converts_and_trains_one(cli, compiled):
    Path("net.py").write_text(f"import torch\nnet = torch.nn.Linear(8, 4)\nmodel = torch.jit.{compiled}\n")
    options = "--train", "--gpu", "t4", "--dtype", "float16", "--json"
    result = cli("memory", "net.py:model", "--input", "float16[4, 8]", *options)
    assert result.exit_code == 0 and json.loads(result.stdout)["by_kind"]["parameters"] == 36 * 2, result.output
