"""Which optimizer takes which parameters, and the defaults of transformers' Trainer."""

import pytest
import torch
from torch import nn

import metatensor as mt
from metatensor.torch import train_step
from tests.memory_oracle import real_peak

TOKENS = mt.spec("int64[2, 3]")
NAMES = [name.lower() for name, item in vars(torch.optim).items() if isinstance(item, type) and name != "Optimizer"]


def network():
    return nn.Sequential(nn.Embedding(200, 64), nn.Linear(64, 128), nn.LayerNorm(128), nn.Linear(128, 200))


def estimate(model, *optimizer, **options):
    return mt.estimate_memory(train_step(model, *optimizer, **options), TOKENS).at()


@pytest.mark.parametrize("name", NAMES)
def test_each_optimizer_trains_an_ordinary_model_or_is_refused_as_a_wrong_call(name):
    if name in ("lbfgs", "sparseadam"):
        with pytest.raises(mt.SpecError):
            estimate(network(), name)
    else:
        assert estimate(network(), name).peak > 2 * sum(parameter.nbytes for parameter in network().parameters())


def test_muon_takes_the_hidden_matrices_and_adamw_the_rest():
    model, tokens = network(), torch.zeros(2, 3, dtype=torch.int64)
    hidden = model[1].weight

    def train():
        rest = [parameter for parameter in model.parameters() if parameter is not hidden]
        optimizers = torch.optim.Muon([hidden]), torch.optim.AdamW(rest)
        for _ in range(2):
            model(tokens).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()

    assert estimate(model, "muon").peak == pytest.approx(real_peak(train, held=[model, tokens]), rel=0.005)


@pytest.mark.parametrize("options", [{"world_size": 2}, {"world_size": 2, "zero": 1}])
def test_muon_goes_with_several_ranks(options):
    at = estimate(network(), "muon", **options)
    assert 0 < at.by_kind["optimizer state"] < estimate(network(), "muon").by_kind["optimizer state"]


def test_trainer_keeps_float32_moments_for_embeddings():
    plain, trainers = (estimate(network(), "adamw_8bit", like_trainer=flag) for flag in (False, True))
    count = 200 * 64
    packed = count + 4 * count // 256
    assert trainers.by_kind["optimizer state"] - plain.by_kind["optimizer state"] == 2 * (4 * count - packed)


def test_trainer_has_master_weights_under_fsdp_in_mixed_precision():
    options = {"world_size": 2, "autocast": True, "like_trainer": True}
    upcast = estimate(network().bfloat16(), **options)
    assert upcast.by_kind == estimate(network(), **options).by_kind
    assert "become float32 master weights" in " ".join(upcast.assumptions)
    assert "reduces their gradients as bfloat16" in " ".join(upcast.assumptions)
    pure = estimate(network().bfloat16(), **options | {"autocast": None})
    assert pure.peak < upcast.peak
    assert "without float32 master weights" in " ".join(pure.assumptions)
