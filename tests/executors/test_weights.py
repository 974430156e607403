"""Checkpoints that are not quite the model's, and inputs that have the name of an option."""

import json
import os

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import metatensor as mt
from metatensor.executors.checkpoints import read_weights

X = torch.ones(1, 4)


def net(depth):
    return nn.Sequential(*[nn.Linear(4, 4) for _ in range(depth)])


@pytest.fixture
def program():
    return mt.trace(net(2), mt.spec("f32[n, 4]"))


def test_a_folder_with_two_checkpoints_is_refused(program, tmp_path):
    for name in "model", "model_old":
        save_file(net(2).state_dict(), tmp_path / f"{name}.safetensors")
    with pytest.raises(mt.FormatError, match="two checkpoints"):
        program.run(X, weights=tmp_path)


@pytest.mark.filterwarnings("error")
def test_shards_run_with_or_without_an_index(program, tmp_path):
    model = net(2)
    homes = {name: f"part{name[0]}.safetensors" for name in model.state_dict()}
    for file in homes.values():
        save_file({name: each for name, each in model.state_dict().items() if homes[name] == file}, tmp_path / file)
    results = [program.run(X, weights=tmp_path)]
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    results.append(program.run(X, weights=tmp_path))
    save_file(net(2).state_dict(), tmp_path / "stale.safetensors")
    with pytest.warns(UserWarning, match="not read: stale"):
        results.append(program.run(X, weights=tmp_path))
    for result in results:
        np.testing.assert_allclose(result, model(X).detach(), atol=1e-6)


def test_unused_weights_are_named(program):
    deeper = net(3)
    with pytest.warns(UserWarning, match=r"not used: 2\.weight, 2\.bias$") as warned:
        result = program.run(X, weights=deeper.state_dict())
    assert warned[0].filename == __file__
    np.testing.assert_allclose(result, deeper[:2](X).detach(), atol=1e-6)


@pytest.mark.filterwarnings("error")
def test_weights_of_a_layer_that_is_not_called_are_no_surprise():
    model = nn.Linear(4, 4)
    model.pooler, model.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
    result = mt.trace(model, X).run(X, weights=model.state_dict())
    np.testing.assert_allclose(result, model(X).detach(), atol=1e-6)


@pytest.mark.parametrize("scale", ["weight_scale", "weight_scale_inv", "scale_weight"])
def test_fp8_weights_are_not_cast_without_their_scales(program, tmp_path, scale):
    weights = net(2).state_dict()
    weights |= {"0.weight": weights["0.weight"].to(torch.float8_e4m3fn), f"0.{scale}": torch.tensor(0.01)}
    save_file(weights, tmp_path / "fp8.safetensors")
    with pytest.raises(mt.RunError, match=f"quantised.*{scale}"):
        program.run(X, weights=tmp_path)


def test_an_input_named_weights():
    class Weighted(nn.Linear):
        def forward(self, x, weights, seed):
            return super().forward(x) * weights + seed["offset"]

    other, shares, seed = Weighted(4, 4), torch.rand(4), {"offset": torch.rand(4)}
    program = mt.trace(Weighted(4, 4), X, shares, seed)
    np.testing.assert_array_equal(program.run(X, weights=shares, seed=seed), program.run(X, shares, seed))
    result = program.run(X, shares, seed=seed, weights=other.state_dict())
    np.testing.assert_allclose(result, other(X, shares, seed).detach(), atol=1e-6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["weights.pt", "pytorch_model.bin"])
@pytest.mark.parametrize("nesting", [None, "state_dict", "model"])
def test_pickled_weights_are_read(program, tmp_path, name, nesting):
    model = net(2).bfloat16()
    content = {nesting: model.state_dict(), "epoch": 3} if nesting else model.state_dict()
    torch.save(content, tmp_path / name, _use_new_zipfile_serialization=nesting != "model")
    for source in tmp_path, tmp_path / name:
        np.testing.assert_allclose(program.run(X, weights=source), model.float()(X).detach(), atol=1e-6)


@pytest.mark.filterwarnings("error")
def test_pickled_shards_are_read_by_their_index(program, tmp_path):
    model = net(2)
    homes = {name: f"pytorch_model-{name[0]}.bin" for name in model.state_dict()}
    for file in homes.values():
        torch.save({name: each for name, each in model.state_dict().items() if homes[name] == file}, tmp_path / file)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    torch.save({"rate": 0.1}, tmp_path / "training_args.bin")
    np.testing.assert_allclose(program.run(X, weights=tmp_path), model(X).detach(), atol=1e-6)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_runs_no_code(program, tmp_path):
    torch.save({"0.weight": MakesAFolder(tmp_path / "made")}, tmp_path / "weights.pt")
    with pytest.raises(mt.FormatError, match="more than tensors"):
        program.run(X, weights=tmp_path / "weights.pt")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("content", "reason"), [(X, "not a state_dict"), ({"ema": {"x": X}}, "only: ema"), (net(2), "state_dict")]
)
def test_a_pickle_without_weights_says_what_it_holds(program, tmp_path, content, reason):
    torch.save(content, tmp_path / "weights.pt")
    with pytest.raises(mt.FormatError, match=reason):
        program.run(X, weights=tmp_path / "weights.pt")


@pytest.mark.parametrize("shard_size", [10**9, 40])
def test_a_variant_is_read_only_if_the_folder_has_nothing_else(tmp_path, shard_size):
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=4, intermediate_size=4, num_hidden_layers=1, num_attention_heads=1
    )
    model = transformers.LlamaForCausalLM(config)
    for variant, dtype in ("fp16", "float16"), (None, "float32"):
        model.to(getattr(torch, dtype)).save_pretrained(tmp_path, variant=variant, max_shard_size=shard_size)
        weights = read_weights(tmp_path)
        assert weights.keys() == model.state_dict().keys()
        assert {array.dtype.name for array in weights.values()} == {dtype}


def test_every_dtype_of_safetensors_is_read(tmp_path):
    packed = torch.arange(6, dtype=torch.uint8).view(2, 3)
    others = {name: torch.ones(2).to(getattr(torch, name)) for name in ("float8_e4m3fnuz", "complex64")}
    save_file({"packed": packed.view(torch.float4_e2m1fn_x2), **others}, tmp_path / "model.safetensors")
    weights = read_weights(tmp_path)
    np.testing.assert_array_equal(weights["packed"], packed)
    assert all(weights[name].dtype.name == name and (weights[name] == 1).all() for name in others)
