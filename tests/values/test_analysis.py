"""Real eager values lie within their ranges, reach the ends that are called attained, and equal their formulas."""

import contextlib
import itertools

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import metatensor as mt
from metatensor.analysis.paths.index_ranges import IndexRanges
from metatensor.api.program import graph_of
from metatensor.rules import ValueRange, like
from metatensor.symbolic import Substitution
from metatensor.torch import function
from metatensor.values.ranges import at_positions

pytestmark = pytest.mark.filterwarnings("ignore")
STARTS = {
    "columns": lambda x, k: torch.arange(x.shape[1]),
    "rows": lambda x, k: torch.arange(x.shape[0])[:, None] + k,
    "falling": lambda x, k: torch.arange(k, k - 2 * x.shape[1], -2),
    "ones": lambda x, k: torch.ones_like(x, dtype=torch.int64),
    "size": lambda x, k: torch.full((), x.shape[1] + k),
    "sizes": lambda x, k: torch.tensor([x.shape[0], k, x.shape[1]])[k % 3 :][:, None, None],
    "literal": lambda x, k: torch.tensor([4, -1, 0, 9, 2, 2, k])[: x.shape[1]],
    "table": lambda x, k: torch.arange(8)[: x.shape[1]],
    "spaced": lambda x, k: torch.linspace(k / 2, x.shape[0] - 1, x.shape[1]),
    "eye": lambda x, k: torch.eye(*x.shape, dtype=torch.bool if k % 2 else None),
    "triangle": lambda x, k: torch.triu_indices(*x.shape, -abs(k))[k % 2, :1],
    "argmax": lambda x, k: x.argmax(k % 2, keepdim=True),
    "argsort": lambda x, k: x.argsort(k % 2),
    "top": lambda x, k: x.topk(1).indices,
    "signs": lambda x, k: x > 0,
    "data": lambda x, k: x / (x > -1),
    "bucketize": lambda x, k: torch.bucketize(x, torch.tensor([-1.0, 0.0])),
}
STEPS = {
    "add": lambda a, b, k: a + b,
    "scaled": lambda a, b, k: torch.sub(a, b, alpha=k),
    "rsub": lambda a, b, k: k - a,
    "mul": lambda a, b, k: a * b,
    "times": lambda a, b, k: a * k,
    "fraction": lambda a, b, k: a * (k / 4),
    "infinite": lambda a, b, k: a * -torch.inf,
    "large": lambda a, b, k: a * 100,
    "floor": lambda a, b, k: a // (abs(k) + 1),
    "by tensor": lambda a, b, k: a // b.clamp(min=1),
    "trunc": lambda a, b, k: torch.div(a, 2, rounding_mode="trunc"),
    "quotient": lambda a, b, k: a / (abs(k) + 1.5),
    "remainder": lambda a, b, k: a % (b.abs() + 1),
    "fmod": lambda a, b, k: a.fmod(3),
    "modulo": lambda a, b, k: a % a.numel(),
    "log": lambda a, b, k: a.log(),
    "round": lambda a, b, k: a.round(),
    "neg": lambda a, b, k: -a,
    "abs": lambda a, b, k: a.abs(),
    "minimum": lambda a, b, k: torch.minimum(a, b),
    "maximum": lambda a, b, k: torch.maximum(a, b),
    "clamp": lambda a, b, k: a.clamp(k, 2),
    "clamp_max": lambda a, b, k: a.clamp_max(k),
    "in place": lambda a, b, k: a.clone().add_(k),
    "in part": lambda a, b, k: ((copy := a.clone())[..., :1].fill_(k), copy)[1],
    "put": lambda a, b, k: a.clone().index_put_([a > k], b.flatten()[0].to(a.dtype), k % 2 == 0),
    "masked in part": lambda a, b, k: ((copy := a.clone())[..., 1:].masked_fill_(a[..., 1:] < k, 7), copy)[1],
    "least": lambda a, b, k: (a > k) * torch.finfo(torch.float32).min,
    "filled up": lambda a, b, k: torch.nn.functional.pad(a, (k % 2, 2), value=k),
    "copy_": lambda a, b, k: (a + b).copy_(b),
    "lt": lambda a, b, k: a < b,
    "ge": lambda a, b, k: a >= k,
    "eq": lambda a, b, k: a == b,
    "ne": lambda a, b, k: a != k,
    "and": lambda a, b, k: a & b,
    "or": lambda a, b, k: a | b,
    "invert": lambda a, b, k: ~a,
    "logical": lambda a, b, k: a.logical_and(b).logical_or(b.logical_not()),
    "all": lambda a, b, k: a[..., 1:].all(-1, keepdim=True),
    "any": lambda a, b, k: a[..., 1:].any(-1, keepdim=True),
    "where": lambda a, b, k: torch.where(a < k, a, b - a),
    "where flipped": lambda a, b, k: torch.where(a > k, (a + 0).flip(-1), k),
    "masked_fill": lambda a, b, k: a.masked_fill(a == k, 1),
    "sum": lambda a, b, k: a.sum(-1, keepdim=True),
    "cumsum": lambda a, b, k: a.cumsum(-(k % 2)),
    "max": lambda a, b, k: a.max(),
    "sort": lambda a, b, k: a.sort().values,
    "tril": lambda a, b, k: (a + b).tril(k),
    "pad": lambda a, b, k: torch.nn.functional.pad(a, (1, -1), value=k),
    "cat": lambda a, b, k: torch.cat([a, b], -1)[..., 1:],
    "continued": lambda a, b, k: torch.cat([a, a[..., -1:] + k], -1),
    "stack": lambda a, b, k: torch.stack([a.flatten()[0], b.flatten()[-1]])[k % 2],
    "last": lambda a, b, k: a[..., -1:],
    "strided": lambda a, b, k: a[..., k % 2 :: 2],
    "row": lambda a, b, k: (a + b)[-(k % 2)],
    "transposed": lambda a, b, k: (a + b).mT,
    "flat": lambda a, b, k: (a + b).flatten()[1:],
    "diagonal": lambda a, b, k: (a + b).diagonal(),
    "outer": lambda a, b, k: a[..., None] - a[..., None, :],
    **{
        str(dtype): lambda a, b, k, dtype=dtype: a.to(dtype)
        for dtype in (torch.bool, torch.uint8, torch.int8, torch.int64, torch.bfloat16, torch.float32)
    },
}
numbers, earlier = st.integers(-3, 3), st.integers(0, 3)
starts = st.lists(st.tuples(st.sampled_from(list(STARTS)), numbers), min_size=2, max_size=3)
steps = st.lists(st.tuples(st.sampled_from(list(STEPS)), earlier, earlier, numbers), min_size=4, max_size=10)


def computed(x, starts, steps):
    tensors = [STARTS[name](x, k) for name, k in starts]
    for name, first, second, k in steps:
        tensors.append(STEPS[name](tensors[~first % len(tensors)], tensors[~second % len(tensors)], k))
    return [*tensors, x + 1]


def valid(starts, steps):
    """The steps that eager accepts, at sizes that do not broadcast by chance."""
    kept = []
    for step in steps:
        with contextlib.suppress(RuntimeError, IndexError, TypeError, NotImplementedError):
            for shape in (3, 5), (4, 6):
                computed(torch.ones(shape), starts, [*kept, step])
            kept.append(step)
    return kept


@settings(max_examples=150)
@given(starts, steps)
@example([("rows", 0), ("columns", 0)], [("scaled", 0, 1, 1), ("abs", 0, 0, 0), ("where", 0, 0, 2), ("last", 2, 0, 0)])
@example([("rows", 0), ("ones", 0)], [("filled up", 0, 0, 0), ("cumsum", 0, 0, 1), ("mul", 0, 1, 0), ("put", 0, 0, 9)])
def test_ranges_hold_for_eager_values(starts, steps):
    steps = valid(starts, steps)
    traced = function(lambda x: computed(x, starts, steps))
    graph = graph_of(mt.trace(traced, mt.spec("float32[b, n]")))
    analysis = IndexRanges(graph)
    ranges = [analysis.of(value, graph.nodes[-1]) for value in graph.result[:-1]]
    for b, n in itertools.product((1, 2, 3), (1, 2, 3, 6)):
        at_sizes = Substitution({"b": b, "n": n})
        if not all(at_sizes(condition.test) for condition in graph.conditions):
            continue
        x = torch.randn(b, n, generator=torch.Generator().manual_seed(b * n))
        for found, tensor in zip(ranges, computed(x, starts, steps)):
            values = tensor.double().numpy()
            assert found.low is None or (values >= at_sizes(found.low)).all()
            assert found.high is None or (values <= at_sizes(found.high)).all()
            if found.attained and values.size:
                assert (values.min(), values.max()) == (at_sizes(found.low), at_sizes(found.high))
            for index in np.ndindex(values.shape) if found.formula is not None else ():
                assert values[index] == at_sizes(at_positions(found.formula, dict(enumerate(index, -len(index)))))


@pytest.mark.parametrize("change", [lambda i: i + i, lambda i: i * 2, lambda i: i // 2])
@pytest.mark.parametrize("steps_between", [0, 1100])
def test_a_number_keeps_its_range_however_long_ago_it_was_computed(change, steps_between):
    def model(x):
        count = change(x[0].argmax())
        for _ in range(steps_between):
            count = count.clone()
        return sum(x for _ in range(count.item() + 1))

    assert mt.check(function(model), mt.spec("float32[n, 4]")).verdict == "ok"


def test_a_plug_in_declares_the_range_of_its_result():
    @mt.rule("tests::next_position", values=lambda input: ValueRange(input.low + 1, input.high + 1, input.attained))
    def next_position(input: mt.Layout) -> mt.Layout:
        return like(input)

    def model(x):
        return mt.zeros(8)[getattr(mt.ops, "tests::next_position")(mt.arange(x.shape[0]))]

    assert [needed.text for needed in mt.check(model, mt.spec("float32[n]")).requirements] == ["n <= 7"]


def test_selections_by_one_mask_have_one_length():
    def model(boxes, scores):
        keep = scores > 0.5
        best = scores[keep].topk(min(3, len(torch.where(keep)[0]))).indices
        return boxes[keep][best]

    report = mt.check(function(model), mt.spec("float32[n, 4]"), mt.spec("float32[n]"))
    assert report.verdict == "ok" and "needs values" not in str(report), str(report)


def test_a_mask_that_was_written_to_selects_another_length():
    def model(x):
        keep = x > 0
        first = x[keep]
        keep[0] = False
        return first, x[keep]

    program = mt.trace(function(model), mt.spec("float32[n]"))
    assert [len(part) for part in program.run(torch.ones(5).numpy())] == [5, 4]
    assert program.outputs[0].shape[0] is not program.outputs[1].shape[0]
