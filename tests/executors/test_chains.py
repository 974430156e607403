"""Large tensors go through pointwise calls in blocks and on threads. Eager says what must come out."""

import copy
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import metatensor as mt
from metatensor.api.program import graph_of
from metatensor.executors.chains import Chain
from metatensor.executors.numpy import threads
from metatensor.executors.planning import plan_for
from metatensor.torch import function

SIDE = 190
STEPS = [
    lambda a, b: a * b,
    lambda a, b: a + b[:1],
    lambda a, b: a - b[..., :1, :1],
    lambda a, b: a + b.mT,
    lambda a, b: (a.mT * 2).tanh(),
    lambda a, b: a.mul_(0.5),
    lambda a, b: a.mT.relu_(),
    lambda a, b: (a[:1].neg_(), a)[1],
    lambda a, b: a.clamp(-1, 1) ** 3,
    lambda a, b: torch.where(a > 0.1234, a, b),
    lambda a, b: a.masked_fill(b < -5, 2.0),
    lambda a, b: (a.double() / 3).float(),
    lambda a, b: F.gelu(a),
    lambda a, b: a + b.mean(),
    lambda a, b: a.contiguous(),
]


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setattr(threads, "_thread_count", lambda: 3)


def close(got, expected):
    np.testing.assert_allclose(got, expected.detach(), rtol=1e-4, atol=2e-5)


@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9), st.integers(0, 9)), max_size=8))
def test_random_chains_give_eagers_values(steps):
    def model(x):
        values = [x + 0, x.cos()]
        for step, first, second in steps:
            values.append(step(values[-1 - first % len(values)], values[-1 - second % len(values)]))
        values[0].add_(values[1])
        return values[-1], values[len(values) // 2]

    x = torch.randint(-8, 8, (3, SIDE, SIDE), generator=torch.Generator().manual_seed(0)) / 4
    for got, expected in zip(mt.trace(function(model), mt.spec("float32[n, s, s]")).run(x), model(x)):
        close(got, expected)


def test_a_chain_stores_only_its_result():
    program = mt.trace(function(lambda x: ((x * 2 + 1).abs().sqrt() - x).tanh()), mt.spec("float32[n]"))
    x = np.linspace(-1, 1, 16_000_000, dtype="float32")
    plan = plan_for(graph_of(program))
    assert [type(each) for each in plan.steps] == [Chain]
    program.run(x)
    tracemalloc.start()
    result = program.run(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(result, np.tanh(np.sqrt(np.abs(x * 2 + 1)) - x))
    assert x.nbytes < plan.peak({"n": len(x)}) <= peak < 1.1 * x.nbytes


@pytest.mark.parametrize(
    "write",
    [
        lambda x, rows: x.index_fill(0, rows, 1),
        lambda x, rows: (x + 1).index_put_((rows,), x[:2]),
        lambda x, rows: x.index_copy(0, rows, x[:2]) * 2,
    ],
)
def test_a_write_by_index_is_not_cut_into_blocks(write):
    x, rows = torch.rand(1024, 512), torch.tensor([0, 900])
    program = mt.trace(function(write), mt.spec("float32[n, 512]"), mt.spec("int64[2]"))
    np.testing.assert_array_equal(program.run(x, rows), write(x, rows))


def test_an_error_in_a_block_names_its_line():
    program = mt.trace(function(lambda x: (x + 1) // x), mt.spec("int64[n]"))
    with pytest.raises(mt.RunError, match=r"(?s)divided by 0.*test_chains\.py"):
        program.run(np.arange(400_000)[::-1].copy())


def block(channels, kernel, **options):
    norm = nn.BatchNorm2d(channels)
    for each in norm.weight, norm.bias, norm.running_mean, norm.running_var:
        each.data.uniform_(0.5, 2)
    return nn.Sequential(nn.Conv2d(channels, channels, kernel, **options), norm, nn.ReLU6(inplace=True))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: block(24, 7, padding=3, groups=24), (2, 24, 70, 61)),
        (lambda: block(24, (3, 2), padding=(0, 2), dilation=(2, 3), groups=24), (2, 24, 70, 61)),
        (lambda: block(40, 3, stride=(2, 3), padding=4, groups=40), (2, 40, 99, 120)),
        (lambda: block(64, 3, padding=1, groups=2), (23, 64, 7, 8)),
        (lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True), (2, 30, 64, 65)),
        (lambda: nn.LayerNorm(50), (2, 30, 64, 50)),
    ],
)
def test_large_layers_give_eagers_values(make, shape, memory_format):
    torch.manual_seed(0)
    model, x = make().eval(), torch.randn(shape).contiguous(memory_format=memory_format)
    close(mt.trace(model, x).run(x), model(x))


def test_pooling_in_pieces_finds_eagers_indices():
    x = torch.randint(3, (2, 30, 64, 65)).float().log()
    pool = function(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True))
    np.testing.assert_array_equal(mt.trace(pool, x).run(x)[1], pool(x)[1])


def test_repeated_runs_see_new_inputs_and_changed_weights():
    model = block(4, 3).eval()
    program = mt.trace(model, mt.spec("float32[n, 4, 150, 150]"))
    results = []
    for change in lambda weight: weight.mul_(2), lambda weight: weight.set_(weight + 1), lambda weight: None:
        x = torch.randn(1, 4, 150, 150)
        results.append((program.run(input=x.numpy()), copy.deepcopy(model)(x)))
        with torch.no_grad():
            change(model[1].weight)
    for got, expected in results:
        close(got, expected)
    with pytest.raises(mt.RunError, match="must be float32"):
        program.run(input=x.double().numpy())


@torch.no_grad()
def test_the_fused_encoder_layer_and_plain_batch_norm_take_tensors_of_many_blocks():
    layer, x = nn.TransformerEncoderLayer(64, 2, 32, batch_first=True).eval(), torch.rand(300, 8, 64)
    close(mt.trace(layer, mt.spec("float32[n, 8, 64]")).run(x), layer(x))

    def normed(x):
        statistics = x[0, :, 0], x[1, :, 0] + 1
        return torch.ops.aten._native_batch_norm_legit_no_training(x, None, None, *statistics, 0.1, 1e-5)[0]

    close(mt.trace(function(normed), mt.spec("float32[300, 8, 64]")).run(x), normed(x))
