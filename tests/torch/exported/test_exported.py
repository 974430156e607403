"""`torch.export` in both directions. The program that PyTorch exports is the oracle."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, export

import metatensor as mt
from metatensor import torch_private


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head, self.tied = nn.Embedding(256, 8), nn.Linear(8, 4), nn.Linear(8, 4)
        self.tied.weight = self.head.weight
        self.register_buffer("scale", torch.rand(8), persistent=False)

    def forward(self, x, extras, doubled=True):
        with torch.no_grad():
            x = x * self.scale
        x = x + self.table(torch.arange(x.shape[1])) * extras["mask"][..., None]
        first, second = (self.head(x) + self.tied(x)).split(2, -1)
        return first.max(-1).values * (2 if doubled else 1), second


class Halving(nn.Module):
    def forward(self, x, rows):
        pooled = nn.functional.max_pool2d(x, 4)
        return x + nn.functional.interpolate(pooled, scale_factor=4), torch.stack([row.sin() for row in rows])


class Options(nn.Module):
    def forward(self, x, **options):
        return x.sin()


def inputs(batch, seq):
    return torch.randn(batch, seq, 8), {"mask": torch.ones(batch, seq)}


def test_export_is_given_the_limit_that_it_misses():
    model = Positions()
    report = mt.check(model, mt.spec("f32[batch, seq, 8]"), {"mask": mt.spec("f32[batch, seq]")}, doubled=True)
    program = export(model, inputs(2, 5), {"doubled": True}, dynamic_shapes=report.dynamic_shapes()).module()
    for sizes in (1, 1), (3, 256):
        example = inputs(*sizes)
        torch.testing.assert_close(program(*example, doubled=True), model(*example))
    with pytest.raises((AssertionError, RuntimeError), match="256"):
        program(*inputs(2, 257), doubled=True)


def test_multiples_are_named_and_a_loop_is_fixed():
    shapes = mt.check(Halving(), mt.spec("f32[batch, 3, h, w]"), mt.spec("f32[n, 2]")).dynamic_shapes()
    program = export(Halving(), (torch.randn(2, 3, 8, 12), torch.randn(3, 2)), dynamic_shapes=shapes).module()
    assert shapes["rows"] is None and program(torch.randn(5, 3, 16, 40), torch.randn(3, 2))[0].shape == (5, 3, 16, 40)
    with pytest.raises((AssertionError, RuntimeError)):
        program(torch.randn(5, 3, 18, 40), torch.randn(3, 2))


class Apart(nn.Module):
    def forward(self, x, longer, halves, others):
        return x + 1, longer + 1, halves.chunk(2)[0], others + 1


def test_shared_sizes_are_tied_where_export_takes_a_name():
    def arguments(*lengths):
        return tuple(map(torch.ones, lengths))

    shapes = mt.check(Apart(), *map(mt.spec, ["f32[n]", "f32[2*n + 1]", "f32[m]", "f32[m]"])).dynamic_shapes()
    program = export(Apart(), arguments(3, 7, 8, 8), dynamic_shapes=shapes).module()
    assert list(map(len, program(*arguments(5, 11, 12, 12)))) == [5, 11, 6, 12]
    with pytest.raises((AssertionError, RuntimeError)):
        program(*arguments(5, 13, 12, 12))


class Named(nn.Module):
    def forward(self, x):
        doubled = torch.cat([x, x])
        return {"scores": doubled.view(-1, 2), "levels": [x + 1, {"total": x.sum()}]}


def test_a_file_keeps_the_names_of_its_outputs_and_its_lines(cli):
    torch.export.save(export(Named(), (torch.ones(3),), dynamic_shapes=({0: Dim.DYNAMIC},)), "named.pt2")
    ours = json.loads(cli("check", "named.pt2", "--input", "f32[n]", "--json").stdout)["outputs"]
    assert ours == {"scores": "float32[n, 2]", "levels.0": "float32[n]", "levels.1.total": "float32[]"}
    lines = cli("shapes", "named.pt2", "--input", "f32[n]").stdout.splitlines()
    assert any("doubled = torch.cat([x, x])" in line and line.endswith("# float32[2*n]") for line in lines)


@pytest.mark.skipif(torch_private.RELEASE >= (2, 14), reason="export takes such arguments")
def test_an_argument_that_export_cannot_take_is_named():
    report = mt.check(Options(), mt.spec("f32[batch, 2]"), use_cache=False)
    with pytest.warns(UserWarning, match="use_cache goes to the"):
        report.dynamic_shapes()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, path = Positions(), tmp_path_factory.mktemp("exported") / "model.pt2"
    free = {0: Dim("batch", max=64), 1: 2 * Dim("half", max=500)}
    shapes = {"x": free, "extras": {"mask": free}, "doubled": None}
    torch.export.save(export(model, inputs(2, 6), {"doubled": True}, dynamic_shapes=shapes), path)
    return model, str(path)


NAMED = ("--input", "x=f32[batch,seq,8]", "--input", "extras_mask=f32[batch,seq]")


def test_a_file_is_checked_with_its_own_limits_and_the_models(cli, saved):
    found = json.loads(cli("check", saved[1], *NAMED, "--json").stdout)
    assert found["verdict"] == "ok" and found["outputs"]["1"] == "float32[batch, seq, 2]"
    assert {"batch <= 64", "seq % 2 == 0"} < set(found["constraints"])
    (limit,) = [needed for needed in found["constraint_details"] if "256" in needed["condition"]]
    assert (limit["module"], limit["file"]) == ("table", __file__)
    assert cli("memory", saved[1], "--json").exit_code == 0


def test_a_file_moves_to_a_card_with_the_tensors_that_it_makes(cli, saved):
    sized = cli("memory", saved[1], *NAMED, "--set", "batch=2,seq=4", "--gpu", "t4")
    assert sized.exit_code == 0 and sized.stdout.startswith("fits"), sized.output


class Scaled(nn.Module):
    def forward(self, x):
        return x * x.shape[0] ** -0.5 + x.shape[0] ** 2 + torch.sym_sqrt(x.shape[0])


def test_powers_of_a_size_are_computed(cli):
    torch.export.save(export(Scaled(), (torch.ones(3),), dynamic_shapes=({0: Dim("n")},)), "scaled.pt2")
    assert cli("trace", "scaled.pt2", "-o", "scaled.mtp").exit_code == 0
    x = torch.randn(7)
    np.testing.assert_allclose(mt.load("scaled.mtp").run(x.numpy()), Scaled()(x).numpy(), rtol=1e-5)


def test_a_file_runs_with_its_weights(cli, saved):
    model, (x, extras) = saved[0], inputs(3, 10)
    assert "`metatensor trace " in cli("run", saved[1]).stderr
    assert cli("trace", saved[1], "-o", "model.mtp").exit_code == 0
    weights = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    results = mt.load("model.mtp").run(x.numpy(), extras["mask"].numpy(), weights=weights)
    for ours, eager in zip(results, model(x, extras)):
        np.testing.assert_allclose(ours, eager.detach().numpy(), rtol=1e-5, atol=1e-6)


def edit(path, old, new):
    with zipfile.ZipFile(path) as source, zipfile.ZipFile("edited.pt2", "w") as edited:
        for name in source.namelist():
            data = source.read(name)
            edited.writestr(
                name,
                data.replace(old.encode(), new.encode()) if name.endswith(("model.json", "program.json")) else data,
            )


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        ("Symbol(", "__import__('pathlib').Path('ran').touch() or Symbol(", 3),
        ("torch.ops.aten.mul.Tensor", "os.system", 3),
        ("torch.ops.aten.mul.Tensor", "torch.ops.aten.save.default", 3),
        ('"nodes"', '"knots"', 2),
        ("{", "[", 2),
    ],
)
def test_a_files_text_is_never_run(cli, saved, old, new, status):
    edit(saved[1], old, new)
    assert cli("check", "edited.pt2").exit_code == status and not Path("ran").exists()


def test_arguments_are_passed_right_where_an_early_file_does_not_say_how(cli, saved):
    edit(saved[1], '"kind"', '"unknown"')
    assert cli("check", "edited.pt2").stdout == cli("check", saved[1]).stdout


def test_a_file_that_is_missing_or_cut_short_is_named(cli, saved):
    Path("short.pt2").write_bytes(Path(saved[1]).read_bytes()[:-200])
    for name in "short.pt2", "absent.pt2":
        result = cli("check", name)
        assert result.exit_code == 2 and name in result.stderr
