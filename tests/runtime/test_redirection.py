"""Ordinary Python around tensors: builtins, hashing, formatting and `try`."""

import functools
import numbers

import numpy as np
import pytest
import torch
from torch import nn

import metatensor as mt
import metatensor.numpy
from metatensor.runtime.redirection import redirected
from metatensor.torch import function

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = mt.spec("f32[n, 4]")


def is_plain(x):
    return type(x) is torch.Tensor


def as_pair(size):
    return (size, size) if isinstance(size, int) else size


def either(first, second, caught=RuntimeError):
    def model(x):
        try:
            return first(x)
        except caught:
            return second(x)

    return model


def logs(x):
    message = f"{len(x)} rows of {x.shape}"
    print(message, x.shape[0], f"{x.mean():.2f}")
    assert x.ndim == 2, f"not {x.shape}"
    return x


def eager(model, n, make=torch.tensor):
    x = np.arange(4 * n, dtype="f4").reshape(n, 4) + 1
    try:
        return x, np.asarray(model(make(x)))
    except (RuntimeError, IndexError, KeyError):
        return x, None


def assert_is_eager(report, model, make=torch.tensor):
    for n in range(1, 11):
        x, expected = eager(model, n, make)
        assert report.holds(n=n) is (expected is not None), n
        if expected is not None:
            np.testing.assert_allclose(report.program.run(x), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.view(len(x), 2, -1),
        lambda x: x[: int(len(x) * 0.75)],
        lambda x: x[: int(x.shape[0] ** 0.5)],
        lambda x: x / float(x.shape[0]),
        lambda x: x.new_ones([int(size / 2) for size in x.shape]),
        lambda x: x.mean(1) if is_plain(x) else x,
        lambda x: x.new_ones(as_pair(x.shape[0])),
        lambda x: x * isinstance(x.sum().item(), numbers.Real),
        lambda x: x[x.shape[0] - 1, 1:] + x[None, ..., x.shape[0] // 2, :][0, 1:],
        lambda x: torch.zeros(len(x), dtype=int) + int.from_bytes(*[b"a", "big"]),
        either(lambda x: x.view(3, -1), lambda x: x.view(5, -1)),
        logs,
        lambda x: x * 2 if x.shape[0] in {4, 8} else x,
        lambda x: x * x.shape[0].bit_length(),
    ],
)
def test_these_are_decided_for_all_sizes(model):
    code = model.__code__
    report = mt.check(function(model), ROWS)
    assert report.ok, report
    assert model.__code__ is code
    assert_is_eager(report, model)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x * 2 if (x.shape[0] > 3) is True else x,
        lambda x: x * {"4": 2.0}.get(str(x.shape[0]), 1.0),
        lambda x: x * {"n7": 2.0}[f"n{x.shape[0]}"],
        lambda x: x + functools.cache(torch.arange)(x.shape[0])[:, None],
        either(lambda x: x[torch.arange(6)], lambda x: x, IndexError),
    ],
)
def test_what_tells_a_symbol_from_a_number_is_undecided_but_each_size_gets_eagers_answer(model):
    report = mt.check(function(model), ROWS)
    assert report.verdict == "undecided" and report.undecided[0].place.file == __file__
    for n in range(1, 11):
        assert report.holds(n=n) in (eager(model, n)[1] is not None, None)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x * 2 if x.shape[0] in {4, 8} else x,
        lambda x: x if isinstance(x, np.ndarray) else x[0],
        lambda x: x * (2 if isinstance(x.sum(), np.floating) else 3),
        lambda x: x.reshape(len(x), 2, 2) / float(x.max()),
    ],
)
def test_numpy_code_gets_numpys_answers(model):
    assert_is_eager(mt.check(metatensor.numpy.function(model), ROWS), model, np.array)


def test_a_torchscript_function_keeps_its_sizes_free():
    scripted = torch.jit.script(nn.GELU())
    for _ in range(4):
        report = mt.check(function(lambda x: scripted(x)), ROWS)
        assert report.ok and str(report.outputs.shape) == "(n, 4)"


@pytest.mark.parametrize("first", [lambda x: x.to_mkldnn().to_dense(), lambda x: x / np.asarray(x).max()])
def test_the_model_cannot_hide_our_own_refusal(first):
    model = function(either(first, lambda x: x, Exception))
    report = mt.check(model, ROWS)
    assert (report.verdict, report.holds(n=3)) == ("undecided", None)
    with pytest.raises(mt.RunError):
        report.program.run(np.ones((3, 4), "f4"))
    with pytest.raises((mt.UndecidedError, mt.UnsupportedOpError)):
        mt.estimate_memory(model, ROWS)


def test_memory_follows_a_caught_refusal():
    memory = mt.estimate_memory(function(either(lambda x: x.view(3, -1), lambda x: x + 1)), ROWS)
    assert [memory.at(n=n).peak for n in (3, 4)] == [48, 2 * 64]


def test_a_redirected_function_acts_as_before_on_ordinary_values():
    def model(items, len=len):
        made = type("Made", (), {})
        return int("17", 8), float("1.5"), len(items), type(items), isinstance(1, int | str), made.__module__

    expected = model([1, 2])
    with redirected([model]), redirected([model]):
        assert model([1, 2]) == expected


def test_an_unmarked_function_gets_a_hint():
    report = mt.check(lambda x: torch.relu(x), ROWS)
    assert report.verdict == "undecided" and "metatensor.torch.function" in str(report)


def test_a_mistake_about_a_tensor_stays_a_fault():
    assert mt.check(function(lambda x: x + None), ROWS).verdict == "fault"
    assert mt.check(function(lambda x: x.no_such_method()), ROWS).verdict == "fault"


def test_a_bug_of_ours_is_no_fault_of_the_model(monkeypatch, cli, tmp_path):
    monkeypatch.setattr("metatensor.analysis.check.judging.find_divergence", lambda graph: {}["missing"])
    (tmp_path / "net.py").write_text("def double(x): return x * 2\n")
    result = cli("check", "net.py:double", "--input", "f32[n]")
    assert result.exit_code == 3 and "metatensor itself failed" in result.stderr


def test_a_write_to_a_saved_tensor_is_a_fault_at_its_line():
    def step(model, x):
        harmless = model(x)
        harmless += x
        y = harmless.sigmoid()
        y += x
        y.sum().backward()

    report = mt.check(function(step), nn.Linear(4, 4), ROWS)
    assert report.errors[0].place.source == "y += x" and report.holds(n=5) is False


def test_seconds_stop_one_long_trace():
    def forever(x):
        while True:
            x = x + 1

    with mt.limits(seconds=0.05):
        assert "seconds" in mt.check(forever, ROWS).undecided[0].reason
