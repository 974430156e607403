"""Real arrays and compiled functions that meet traced values."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import metatensor as mt
from metatensor.numpy import function
from tests.numpy.oracle import flat

pytestmark = pytest.mark.filterwarnings("ignore")
TABLE = np.random.default_rng(0).normal(size=(10, 3))
SPECS = mt.spec("f64[n, 3]"), mt.spec("int64[n]")


class Layer:
    def __init__(self):
        self.weights = {"table": TABLE.copy()}

    def __call__(self, x, ids):
        return [self.weights["table"][each] for each in (ids, ids // 2)]


def fills_a_copy(x, ids):
    rows = TABLE.copy()
    first = rows[0]
    rows[0] = x.sum(0)
    rows[1, 1] = x.max()
    return rows, first * 2


def accumulates(x, ids):
    total = np.random.default_rng(0).normal(size=30).reshape(10, 3)
    total += x.mean(0)
    counts = np.asarray([0] * 10)
    np.add.at(counts, ids, 1)
    return total, counts


def fills_blank_memory(x, ids):
    free, plain = np.ndarray(x.shape, "float32"), np.ndarray(3)
    free[:], plain[:] = x, x[0]
    return free, plain


def keeps_its_syntax(x, ids, *, scale=2):
    def rows():
        yield from (TABLE[ids] for _ in range(2))

    try:
        with np.errstate(all="ignore"):
            {}["missing"]
    except KeyError:
        return sum(rows()) * max(*[scale, 1]), "abc"[1:].count("b")


def inputs(size):
    random = np.random.default_rng(size)
    return random.normal(size=(size, 3)), random.integers(0, 10, size)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, ids: (TABLE[ids], TABLE[ids, 1:], (TABLE * 2).T[:, ids], TABLE[ids[0]], TABLE[x[0, 0] > TABLE]),
        lambda x, ids: (TABLE.dot(x.T), TABLE.take(ids, axis=0), np.sort(TABLE[0]).searchsorted(x)),
        lambda x, ids: (np.take(TABLE, ids), np.tile(TABLE, (len(x), 1)), TABLE.repeat(x.shape[0], 1)),
        lambda x, ids: (np.float32(x), np.int32(x.sum()), x.dtype.type(x.shape[0]), np.float32(len(x)) * ids),
        lambda x, ids: (np.exp([x, x]), np.maximum.reduce([x, -x, x * x]), np.add([x.min(), 1], (x.max(), 2))),
        lambda x, ids: (np.dot([x[0, 0], 1], [2, 3]), np.ravel([x, x]), np.clip([x.min(), x.max()], 0, 1)),
        lambda x, ids: (math.isnan(x.size), math.isfinite(len(x)), math.isinf(x.sum())),
        lambda x, ids: x * math.log(len(x) + 1, 2) + math.tanh(x.sum()) + math.sqrt(abs(x).sum()),
        Layer(),
        fills_a_copy,
        accumulates,
        fills_blank_memory,
        keeps_its_syntax,
    ],
)
def test_one_trace_serves_all_sizes(call, tmp_path):
    mt.trace(function(call), *SPECS).save(tmp_path / "program")
    # A loaded program cannot trace again.
    program = mt.load(tmp_path / "program")
    for size in 4, 7:
        for ours, theirs in zip(flat(program.run(*inputs(size))), flat(call(*inputs(size))), strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-6, strict=True)


def test_a_slice_of_a_real_table_gives_its_limit():
    report = mt.check(function(lambda x, ids: x + TABLE[: x.shape[0]]), *SPECS)
    assert report.verdict == "ok"
    assert report.holds(n=10)
    assert not report.holds(n=11)


def test_a_mistake_with_a_real_array_is_a_fault():
    assert mt.check(function(lambda x, ids: TABLE.T.dot(x.T)), *SPECS).verdict == "fault"


def adds_in_place(x, ids):
    TABLE[0] += x[0]


def writes_through_a_view(x, ids):
    TABLE[: x.shape[0]][0] = x[0]
    return TABLE.sum()


def changes_under_a_view(x, ids):
    table = TABLE.copy()
    view = table[: x.shape[0]]
    table[0] = 0
    return view + x


def writes_through_a_call(x, ids):
    np.asarray(TABLE)[0] += x[0]
    return TABLE.sum()


@pytest.mark.parametrize("call", [adds_in_place, writes_through_a_view, writes_through_a_call])
def test_writes_to_an_array_from_outside_are_undecided(call):
    before, code = TABLE.copy(), call.__code__
    assert mt.check(function(call), *SPECS).verdict == "undecided"
    np.testing.assert_array_equal(TABLE, before)
    assert call.__code__ is code


def test_other_threads_get_real_arrays():
    def look_up(ids):
        return np.float32(TABLE[ids]).__class__.__name__

    def spawns(x, ids):
        with ThreadPoolExecutor() as pool:
            return look_up(ids), pool.submit(look_up, [0]).result()

    assert mt.trace(function(spawns), *SPECS).outputs == ("Array", "ndarray")


def test_a_table_that_is_read_in_a_loop_is_one_constant():
    table = np.ones((100, 3))
    program = mt.trace(function(lambda x, ids: sum(table[ids + step] for step in range(5))), *SPECS)
    assert [str(each.value) for each in program._graph.inputs].count("float64[100, 3]") == 1


@pytest.mark.parametrize("make", [np.random.RandomState, np.random.default_rng])
def test_shuffling_keeps_every_row(make):
    def shuffled(x, ids):
        make(0).shuffle(x)
        return x

    np.testing.assert_array_equal(mt.trace(function(shuffled), *SPECS).run(*inputs(6)), shuffled(*inputs(6)))


def test_a_fault_in_a_closure_that_each_trace_makes_anew():
    def along(axis):
        return lambda x: x.sum(axis)

    assert mt.check(function(lambda x, ids: along(5)(x)), *SPECS).verdict == "fault"


def test_a_view_shows_a_later_change_of_its_real_array():
    program = mt.trace(function(changes_under_a_view), *SPECS)
    np.testing.assert_array_equal(program.run(*inputs(5)), changes_under_a_view(*inputs(5)))
