"""Saving, restoring and seeding PyTorch's generator inside a trace."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import get_rng_state, manual_seed, set_rng_state
from torch.utils.checkpoint import checkpoint

import metatensor as mt
from metatensor.torch import function

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.ones(64)


@pytest.mark.parametrize("executor", ["numpy", "torch"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_dropout_replays_its_mask(executor, device, reentrant, tmp_path):
    def block(w):
        torch.rand_like(w)
        return F.dropout(w * w, 0.5)

    def step(x):
        first, second = (x.to(device).clone().requires_grad_() for _ in range(2))
        y, z = (checkpoint(block, each, use_reentrant=reentrant) for each in (first, second))
        (y + z).sum().backward()
        return y, first.grad, z, second.grad

    mt.trace(function(step), mt.spec("f32[n]")).save(tmp_path / "step.mtp")
    y, y_grad, z, z_grad = (np.asarray(each) > 0 for each in mt.load(tmp_path / "step.mtp").run(X, executor=executor))
    assert (y == y_grad).all() and (z == z_grad).all() and (y != z).any()


def draws(x):
    manual_seed(5)
    first = torch.rand_like(x)
    state = get_rng_state().clone()
    torch.randn(3)
    with torch.random.fork_rng():
        forked = torch.rand_like(x)
    second = torch.rand_like(x)
    set_rng_state(state)
    torch.randn(3)
    again = torch.rand_like(x)
    manual_seed(5)
    return torch.stack([first, forked, second, again, torch.rand_like(x)])


def test_the_same_draws_are_equal_as_in_eager():
    before = torch.get_rng_state()
    program = mt.trace(function(draws), mt.spec("f32[n]"))
    assert torch.equal(torch.get_rng_state(), before)
    ours, theirs = program.run(X), draws(X).numpy()
    np.testing.assert_array_equal((ours[:, None] == ours).all(-1), (theirs[:, None] == theirs).all(-1))
    np.testing.assert_array_equal(program.run(X), ours)
    np.testing.assert_array_equal(program.run(X, executor="torch"), theirs)


@pytest.mark.parametrize(("device", "repeats"), [("cuda", True), ("cpu", False)])
def test_a_gpus_state_bears_on_its_own_draws_only(device, repeats):
    def twice(x):
        state = torch.cuda.get_rng_state()
        first = torch.rand_like(x, device=device)
        torch.cuda.set_rng_state(state)
        return first, torch.rand_like(x, device=device)

    assert np.array_equal(*mt.trace(function(twice), X).run(X)) == repeats


def test_generators_of_the_models_own():
    outside = torch.Generator().manual_seed(9)

    def draws(x):
        own, twin = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
        rows = [torch.rand(x.shape, generator=each) for each in (own, twin, torch.manual_seed(2), own, outside)]
        state = own.get_state()
        rows += [torch.poisson(x * 9, own), torch.poisson(x * 9, own.set_state(state))]
        return torch.stack([*rows, torch.rand(x.shape, generator=own.manual_seed(1)), torch.rand(x.shape)])

    program = mt.trace(function(draws), mt.spec("f32[n]"))
    ours, theirs = program.run(X), draws(X).numpy()
    np.testing.assert_array_equal((ours[:, None] == ours).all(-1), (theirs[:, None] == theirs).all(-1))
    np.testing.assert_array_equal(program.run(X, executor="torch"), theirs)
