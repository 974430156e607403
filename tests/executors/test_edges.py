"""Values that eager rejects, and sizes of 0 and 1 at which it acts otherwise."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import metatensor as mt
from metatensor.torch import function

pytestmark = pytest.mark.filterwarnings("ignore")
X, INDEX = torch.tensor([[1.5, 2], [3, 4]]), torch.tensor([-1, 0])
REJECTED = {
    "bernoulli": lambda x, i: torch.bernoulli(x),
    "bernoulli_": lambda x, i: x.clone().bernoulli_(-x),
    "normal": lambda x, i: torch.normal(x, -x),
    "multinomial": lambda x, i: torch.multinomial(-x, 1),
    "cholesky": lambda x, i: torch.linalg.cholesky(x).shape,
    "cholesky of NaN": lambda x, i: torch.linalg.cholesky(x * torch.nan),
    "cholesky_ex": lambda x, i: torch.linalg.cholesky_ex(x, check_errors=True),
    "cholesky_inverse": lambda x, i: torch.cholesky_inverse(x * 0),
    "inv": lambda x, i: torch.linalg.inv(torch.stack([x, x * 0])),
    "inv_ex": lambda x, i: torch.linalg.inv_ex(x * 0, check_errors=True),
    "solve_ex": lambda x, i: torch.linalg.solve_ex(x * 0, x, check_errors=True),
    "assertion": lambda x, i: torch._assert_async((x < 0).all()),
    "floor_divide": lambda x, i: i // i,
    "remainder": lambda x, i: 5 % i,
    "fmod": lambda x, i: i.fmod(i),
    "div": lambda x, i: i.div(i, rounding_mode="trunc"),
    "binary_cross_entropy": lambda x, i: F.binary_cross_entropy(x, x / 9),
    "multilabel_margin_loss": lambda x, i: F.multilabel_margin_loss(x, i.expand(2, 2) * 4),
    "ctc_loss": lambda x, i: F.ctc_loss(x[:, None], -i[None, :1], i[1:] + 5, -i[:1]),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "offsets": lambda x, i: F.embedding_bag(-i, x, -i),
    "index_copy": lambda x, i: x.index_copy(0, i, x),
    "max_unpool": lambda x, i: F.max_unpool1d(x[None], i.expand(1, 2, 2), 2),
}


@pytest.mark.parametrize("executor", ["numpy", "torch"])
@pytest.mark.parametrize("name", REJECTED)
def test_a_run_rejects_what_eager_rejects(name, executor):
    with pytest.raises((RuntimeError, IndexError)):
        REJECTED[name](X, INDEX)
    program = mt.trace(function(REJECTED[name]), mt.spec("f32[2, 2]"), mt.spec("i64[2]"))
    with pytest.raises(mt.RunError):
        program.run(X, INDEX, executor=executor)


@pytest.mark.parametrize("shape", [(1, 4, 3), (1, 4, 3, 4), (1, 4, 3, 140), (1, 4, 2, 3, 4)])
@pytest.mark.parametrize("scale", [1.1, 2.1])
@pytest.mark.parametrize("channels_last", [False, True])
def test_nearest_resampling_where_a_scale_keeps_or_doubles_the_size(shape, scale, channels_last):
    def resize(x):
        x = x.detach().requires_grad_()
        y = F.interpolate(x, scale_factor=scale)
        return y, *torch.autograd.grad(y, x, y)

    x = torch.rand(shape)
    if channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    for ours, theirs in zip(mt.trace(function(resize), x).run(x), resize(x)):
        np.testing.assert_allclose(ours, theirs.detach(), rtol=1e-5)


def write_to_expanded(x):
    y = x * 1
    expanded = y[None].expand((x.shape[1] + 3) // 4, *x.shape)
    expanded[: x.shape[1] % 4] = y
    return expanded


SIZED = {
    "index": lambda x: x[:, 1:][torch.arange(3)],
    "index_add": lambda x: x[:, 1:].index_add(0, torch.arange(3), x[:1, 1:].expand(3, -1)),
    "index_fill": lambda x: x[:, 1:].index_fill(0, torch.arange(3), 1),
    "conv_transpose": lambda x: F.conv_transpose1d(x[:, None], x.new_ones(1, 2, 2), stride=2, padding=1),
    "conv_transpose of one": lambda x: F.conv_transpose1d(x[:1, None], x.new_ones(1, 2, 2), stride=2, padding=1),
    "no channels": lambda x: F.conv1d(x.t()[None, 1:], x.new_ones(2, x.shape[1] - 1, 1)),
    "is_contiguous": lambda x: x * 2 if x.t().is_contiguous() else x,
    "copy to itself": lambda x: x.expand(2, -1, -1).copy_(x.expand(2, -1, -1)),
    "copy of a twin": lambda x: x.expand(2, -1, -1).copy_((x + 1).expand(2, -1, -1)),
    "write to expanded": write_to_expanded,
}


@pytest.mark.parametrize("name", SIZED)
def test_empty_and_expanded_tensors(name):
    report = mt.check(function(SIZED[name]), mt.spec("f32[2, n]"))
    for n in 1, 2, 6, 9:
        x = torch.rand(2, n)
        try:
            expected = SIZED[name](x)
        except (RuntimeError, IndexError):
            assert not report.holds(n=n)
            continue
        if report.holds(n=n) is not None or name != "write to expanded":
            assert report.holds(n=n)
            np.testing.assert_allclose(report.all_paths().run(x), expected, rtol=1e-5, strict=True)


def test_scattering_to_a_view_takes_keywords():
    def scatter(x):
        return x.select_scatter(x[0], dim=1, index=0).slice_scatter(x[:1], dim=0, start=1)

    np.testing.assert_array_equal(mt.trace(scatter, mt.spec("f32[2, 2]")).run(X), scatter(X))


LATE_RUN = """
import atexit, threading, numpy as np, metatensor as mt
from metatensor.executors.numpy import threads
threads._thread_count = lambda: 2
program = mt.trace(lambda x: x.erf() * 2 + 1, mt.spec("float32[n]"))
run = lambda: print(program.run(np.zeros(500_000, "float32")).min())
{}
atexit.register(run)
threading.Thread(target=lambda: (threading.main_thread().join(), run())).start()
"""


@pytest.mark.parametrize("earlier", ["", "run()"])
def test_a_large_run_works_after_the_main_thread_has_ended(earlier):
    done = subprocess.run([sys.executable, "-c", LATE_RUN.format(earlier)], capture_output=True, text=True)
    assert done.stdout.split() == ["1.0"] * (2 + bool(earlier)), done.stderr


@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf])
def test_a_pixel_that_is_not_finite_reaches_only_its_neighbours(special):
    def resize(x):
        return F.adaptive_avg_pool2d(x, 3), F.interpolate(x, size=(5, 5), mode="bilinear")

    x = torch.rand(1, 2, 8, 8)
    x[0, 0, 3, 4] = special
    for got, expected in zip(mt.trace(function(resize), x).run(x), resize(x)):
        np.testing.assert_allclose(got, expected, 1e-5)


@pytest.mark.parametrize("ends", [(0, 1), (-1, 1), (0.1, 7.3)])
def test_linspace_rounds_as_eager_does(ends):
    def points(x):
        return torch.linspace(*ends, x.shape[0])

    program = mt.trace(function(points), mt.spec("f32[n]"))
    for length in range(1, 40):
        assert program.run(np.zeros(length, "float32")).tolist() == points(torch.zeros(length)).tolist()
