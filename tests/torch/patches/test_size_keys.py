"""Sizes as keys. Whether a look-up hits must follow eager at every size, and the model's tables must stay clean."""

import functools
from collections import OrderedDict, defaultdict

import pytest
import torch

import metatensor as mt
from metatensor.torch import function

SHARED = OrderedDict({7: 2})


def hits_a_plain_key(x):
    return x.view({6: 4, 9: 3}.get(x.shape[0], 1), -1)


def is_found_by_a_plain_key(x):
    seen = {}
    seen[x.shape[0]] = True
    return x.view(5, -1) if 8 in seen else x


def is_found_in_a_view_of_keys(x):
    seen = {}
    seen.setdefault((x.shape[0], "rows"), 1)
    keys = seen.keys()
    return x.view(5, -1) if (8, "rows") in keys else x


def meets_another_formula(x):
    counts = defaultdict(int)
    for size in x.shape[0], 12 - x.shape[0], 2:
        counts[size] += 1
    return x if len(counts) == 3 else x.view(4, -1)


def misses_and_raises(x):
    return x * {3: 1.0, 11: 2.0}[x.shape[0]]


def is_in_a_set(x):
    return x.view(2, -1) if x.shape[0] in {4, 5} else x


def fills_a_global_table(x):
    if x.shape[0] not in SHARED:
        SHARED[x.shape[0]] = 1
    return x.view(SHARED[x.shape[0]], -1)


def counts_in_a_loop(x):
    seen = {}
    for index in range(x.shape[0]):
        seen[index] = index
    return x.view(5, -1) if 8 in seen else x


def is_in_a_long_table(x):
    return x.view(dict.fromkeys(range(7, 50), 2).get(x.shape[0], 1), -1)


def works(model, n):
    try:
        model(torch.ones(n))
    except (KeyError, RuntimeError):
        return False
    return True


@pytest.mark.parametrize(
    "model",
    [
        hits_a_plain_key,
        is_found_by_a_plain_key,
        is_found_in_a_view_of_keys,
        meets_another_formula,
        misses_and_raises,
        is_in_a_set,
        fills_a_global_table,
        counts_in_a_loop,
        is_in_a_long_table,
    ],
)
def test_look_ups_follow_eager(model, monkeypatch):
    monkeypatch.setitem(globals(), "SHARED", OrderedDict({7: 2}))
    report = mt.check(function(model), mt.spec("float32[n]"))
    assert (report.verdict == "ok") is (model not in (counts_in_a_loop, is_in_a_long_table)), str(report)
    assert list(SHARED) == [7]
    assert [report.holds(n=n) for n in range(1, 14)] == [works(model, n) for n in range(1, 14)]


def test_a_cached_function_gives_one_object_for_one_size_and_keeps_nothing():
    @functools.cache
    def buffer(length):
        return torch.zeros(length)

    def model(x):
        buffer(x.shape[0]).add_(x)
        return buffer(x.shape[0])

    report = mt.check(function(model), mt.spec("float32[n]"))
    assert report.verdict == "ok" and buffer.cache_info().currsize == 0
    assert report.program.run(torch.ones(9).numpy()).tolist() == [1] * 9


def test_a_result_has_plain_keys():
    def model(x):
        levels = {}
        levels[x.shape[0]] = x * 2
        return levels

    program = mt.check(function(model), mt.spec("float32[n]")).program
    assert [(type(key), key) for key in program.run(torch.ones(9).numpy())] == [(int, 9)]
