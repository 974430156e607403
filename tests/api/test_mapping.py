"""`Program.map` on local threads, against eager PyTorch on the whole input."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
import zarr
from threadpoolctl import threadpool_info, threadpool_limits
from torch import nn

import metatensor as mt
from metatensor.executors.numpy.registry import KERNELS
from metatensor.torch import function

ROWS = 23
X = np.random.default_rng(0).standard_normal((ROWS, 3, 4), dtype="float32")
LABELS = np.random.default_rng(1).integers(4, size=ROWS)
W = torch.linspace(-1, 1, 20).reshape(4, 5)


def traced(model, batch="batch"):
    batch = mt.Dim(batch) if isinstance(batch, str) else batch
    return mt.trace(function(model), mt.empty(batch, mt.Dim("seq"), 4), mt.empty(batch, dtype="int64"))


def assert_like_eager(lazy, model, x=X):
    expected = model(torch.tensor(x), torch.tensor(LABELS[: len(x)]))
    assert (lazy.shape, lazy.dtype) == (expected.shape, expected.numpy().dtype)
    np.testing.assert_allclose(lazy.compute(), expected, rtol=1e-4, atol=1e-5)


def written(x, labels):
    y = torch.zeros_like(x)
    y[:, 1:] = x[:, :-1]
    y[y > 1] = 0.5
    y[torch.arange(x.shape[0]), 0, labels] += 1
    return y.transpose_(0, 2)


def mixture_of_experts(x, labels):
    tokens = x.reshape(-1, 4)
    experts, shuffle = tokens.topk(2).indices.reshape(-1).sort()
    ends = torch.histc(experts.float(), 4, 0, 3).cumsum(0, dtype=torch.int32)
    products = torch._grouped_mm(tokens[shuffle // 2], torch.arange(64.0).reshape(4, 4, 4), ends)
    return products[shuffle.argsort()].view(x.shape[0], -1)


def looping_over_experts(x, labels):
    """The last expert gets no token, and the others get none in some chunks."""
    tokens = x.reshape(-1, 4)
    weights, chosen = tokens[:, :3].softmax(1).topk(2)
    y, masks = torch.zeros_like(tokens), F.one_hot(chosen, 4).permute(2, 1, 0) * (tokens[:, 3] > 1)
    for expert in range(4):
        rank, token = torch.where(masks[expert])
        if len(token):
            y.index_add_(0, token, tokens[token] * W[expert, :4] * weights[token, rank, None])
        else:
            y += 1
    return y.view_as(x)


def masked_update(x, labels):
    y = torch.zeros_like(x)
    y[x > 1] = x[x > 1].log()
    y[labels == 2] += x[labels == 2].cumsum(1)
    return y


def mean_of_selected(x, labels):
    selected = x[labels == 3]
    return selected.sum(0) / len(selected) + x.masked_select(x > 2).square().sum()


def fixes_another_size(x, labels):
    torch.ones(x.shape[1]) @ torch.ones(3)
    return x


ACCEPTED = {
    "loop over experts": looping_over_experts,
    "slices along another axis": lambda x, labels: x.index_add(1, torch.tensor([2, 0, 2]), x).index_fill(
        2, torch.tensor([1]), 3
    ),
    "masked update": masked_update,
    "mean of a selection": mean_of_selected,
    "another size is fixed": fixes_another_size,
    "merged and split": lambda x, labels: (x.reshape(-1, 4) @ W).reshape(x.shape[0], -1).softmax(1),
    "rows inside": lambda x, labels: x.transpose(0, 1).reshape(-1, 4).relu(),
    "rows inside and back": lambda x, labels: x.transpose(0, 1).reshape(-1, 4).view(-1, x.shape[0], 4).cumsum(0),
    "joined and cut": lambda x, labels: torch.sub(*torch.cat([x, x * x]).tanh().chunk(2)),
    "joined": lambda x, labels: torch.cat([x, -x]).repeat(2, 1, 1),
    "own row's index": lambda x, labels: x[torch.arange(x.shape[0]), :, labels],
    "count": lambda x, labels: x / x.shape[0] + x.new_full((x.shape[0], 1, 1), x.shape[0]) + x.numel() ** 0.5,
    "len": lambda x, labels: x.view(len(x), -1) / len(x),
    "branch on the count": lambda x, labels: x * 2 if x.shape[0] > 20 else x * 3,
    "writes": written,
    "experts": mixture_of_experts,
    "sum": lambda x, labels: x.sum(0).add_(1).softmax(0),
    "mean": lambda x, labels: x.mean((0, 1), keepdim=True) * x.shape[0],
    "product": lambda x, labels: (1 + x / 9).prod(0),
    "extremes": lambda x, labels: x.max(0).values - x.amin(0) + x.max() + torch.aminmax(x).min,
    "any and all": lambda x, labels: (x > 1.5).any(0) & (x > -1.5).all(0),
    "integers": lambda x, labels: labels.sum() * labels.count_nonzero(),
    "norms": lambda x, labels: x.norm(dim=0) + x.norm(1) + x.logsumexp(0),
    "contraction": lambda x, labels: x[:, 0].T @ x[:, 1] / (x.shape[0] - 1) + torch.einsum("bsi,bsj->ij", x, x),
    "ignored targets": lambda x, labels: F.cross_entropy(x[:, 0], labels.clamp(max=1), W[:, 0].abs(), ignore_index=1),
    "loss": lambda x, labels: F.mse_loss(x[:, 0], x[:, 1]),
    "branch on all rows": lambda x, labels: x * 2 if x.max() > 2 else x * 3,
    "other side of a branch on all rows": lambda x, labels: x * 2 if x.sum() > 1000 else x * 3,
    "number from a reduction": lambda x, labels: x.sum(0)[:, : int(labels.max())] * x.mean().item(),
    "unused mixing": lambda x, labels: (x.cumsum(0), x + 1)[1],
    "no rows": lambda x, labels: W * x.shape[0] + x.new_ones(5),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_chunks_give_what_eager_gives_for_the_whole(name):
    model = ACCEPTED[name]
    assert_like_eager(traced(model).map(X, LABELS, memory=1500), model)


def leaks_by_writing(x, labels):
    y = x.clone()
    y[0] = 0
    return y


def scatters_into_the_first_row(x, labels):
    return x.scatter(2, torch.zeros(1, 1, 1, dtype=torch.long), 9.0)


def experts_with_uncounted_tokens(x, labels):
    experts, shuffle = (labels - 1).sort()
    ends = torch.histc(experts.float(), 4, 0, 3).cumsum(0, dtype=torch.int32)
    return torch._grouped_mm(x[:, 0][shuffle], torch.ones(4, 4, 4), ends)[shuffle.argsort()]


def writes_back_by_another_mask(x, labels):
    y, mask = x.clone(), x > 0
    selected = x[mask]
    mask.copy_(mask.flip(1))
    y[mask] = selected
    return y


REFUSED = [
    ("index_add", lambda x, labels: x.index_add(0, labels, x)),
    ("index_fill", lambda x, labels: x.index_fill(0, torch.tensor([1]), 3)),
    ("index_put", writes_back_by_another_mask),
    ("nonzero", lambda x, labels: (x > 0).nonzero()[:, 0].sum()),
    ("cumsum", lambda x, labels: x[x > 0].cumsum(0).sum()),
    ("max", lambda x, labels: x[x > 0].max()),
    ("div", lambda x, labels: x / len(x[x > 0])),
    ("native_batch_norm", lambda x, labels: F.batch_norm(x[:, 0], None, None, training=True)),
    ("_softmax", lambda x, labels: x.softmax(0)),
    ("cumsum", lambda x, labels: x.reshape(-1, 4).cumsum(0)),
    ("flip", lambda x, labels: x.flip(0)),
    ("arange", lambda x, labels: labels + torch.arange(x.shape[0])),
    ("view", lambda x, labels: x.view(x.shape[1], x.shape[0], 4)),
    ("view", lambda x, labels: x.transpose(0, 1).reshape(-1).view(x.shape[0], -1)),
    ("sub", lambda x, labels: x - x.mean(0)),
    ("mul", lambda x, labels: x * x.max().item()),
    ("mm", lambda x, labels: x[:, 0] @ x[:, 0].T),
    ("addmm", lambda x, labels: torch.addmm(W[:, :4], x[:, 0].T, x[:, 0])),
    ("add", lambda x, labels: x.flatten() + x.transpose(0, 1).flatten()),
    ("slice", lambda x, labels: x[1:]),
    ("select", lambda x, labels: x * 2 if x[0].sum() > 0 else x),
    ("select", leaks_by_writing),
    ("scatter", scatters_into_the_first_row),
    ("index", lambda x, labels: x[labels]),
    ("index", lambda x, labels: x[x > 0]),
    ("sort", lambda x, labels: x[labels.argsort()]),
    ("histc", experts_with_uncounted_tokens),
    ("max", lambda x, labels: x.max(0).indices),
    ("median", lambda x, labels: x.median()),
]


@pytest.mark.parametrize(("operator", "model"), REFUSED, ids=[name for name, _ in REFUSED])
def test_mixing_is_refused_with_the_operator_and_the_line(operator, model):
    with pytest.raises(mt.RunError, match=rf"^cannot map over batch: _?(unsafe_)?{operator} .*\n.*test_mapping.py:\d+"):
        traced(model).map(X, LABELS)


def test_a_size_that_python_needs_as_a_number_is_refused():
    with pytest.raises(mt.RunError, match=r"plain number.*\n.*test_mapping.py"):
        traced(lambda x, labels: torch.stack([row for row in x])).map(X, LABELS)  # noqa: C416


def doubled(x, labels):
    return x * 2


def test_the_chunk_is_the_largest_that_fits():
    program, row = traced(doubled), 2 * X[0].nbytes
    assert program.map(X, LABELS, memory=5 * row).chunks[0] == (5, 5, 5, 5, 3)
    assert program.map(X, LABELS, memory=5 * row - 1).chunks[0] == (4, 4, 4, 4, 4, 3)
    assert program.map(X, LABELS, memory="1MiB").chunks[0] == (ROWS,)
    with dask.config.set(num_workers=3):
        assert program.map(X, LABELS).chunks[0] == (8, 8, 7)
    with pytest.raises(mt.RunError, match="one row takes 96 B"):
        program.map(X, LABELS, memory=row - 1)


def at_most_six(x, labels):
    assert x.shape[0] <= 6
    return x / x.shape[0]


def even(x, labels):
    assert x.shape[0] % 2 == 0
    return x * 2


@pytest.mark.parametrize(
    ("model", "batch", "rows", "chunks"),
    [
        (doubled, mt.Dim("batch", min=4), 22, (7, 7, 4, 4)),
        (doubled, mt.Dim("batch", multiple_of=4), 20, (4, 4, 4, 4, 4)),
        (doubled, mt.Dim("batch", max=6), 14, (6, 6, 2)),
        (doubled, mt.Dim("batch", min=0), 0, (0,)),
        (even, "batch", 14, (6, 6, 2)),
        (at_most_six, "batch", 14, (6, 6, 2)),
    ],
)
def test_every_chunk_meets_the_constraints(model, batch, rows, chunks):
    lazy = traced(model, batch).map(X[:rows], LABELS[:rows], memory=7 * 2 * X[0].nbytes)
    assert lazy.chunks[0] == chunks
    np.testing.assert_allclose(lazy.compute(), X[:rows] / rows if model is at_most_six else X[:rows] * 2)


def test_rows_that_no_chunks_can_cover_are_refused():
    with pytest.raises(mt.RunError, match=r"batch = 23 cannot be cut .* batch % 4 == 0"):
        traced(doubled, mt.Dim("batch", multiple_of=4)).map(X, LABELS)


def test_a_loaded_program_refuses_a_path_that_it_lacks(tmp_path):
    traced(lambda x, labels: x * 2 if x.shape[0] > 20 else x * 3).save(tmp_path / "small.mtp")
    with pytest.raises(mt.RunError, match=r"assumed `batch <= 20`.* batch = 23"):
        mt.load(tmp_path / "small.mtp").map(X, LABELS)


def test_one_row_takes_its_own_path():
    def model(x, labels):
        return x.squeeze()

    assert_like_eager(traced(model).map(X[:1], LABELS[:1]), model, X[:1])


def test_two_sizes_that_must_be_equal_are_cut_together():
    program = mt.trace(function(torch.add), mt.spec("float32[a, 4]"), mt.spec("float32[b, 4]"))
    for over in "a", mt.Dim("b"):
        lazy = program.map(X[:, 0], X[:, 1], over=over, memory=500)
        assert lazy.numblocks[0] > 1
        np.testing.assert_array_equal(lazy.compute(), X[:, 0] + X[:, 1])


def as_zarr(array, folder):
    return zarr.create_array(folder / "x.zarr", data=array, chunks=(7, 2, 4))


def as_mapped(array, folder):
    np.save(folder / "x.npy", np.asfortranarray(np.concatenate([array, array])[::-1]))
    return np.load(folder / "x.npy", mmap_mode="r")[::-1][ROWS:]


def as_changed_private_map(array, folder):
    np.save(folder / "x.npy", np.zeros_like(array))
    mapped = np.load(folder / "x.npy", mmap_mode="c")
    mapped[:] = array
    return mapped


@pytest.mark.parametrize(
    "convert",
    [
        as_zarr,
        as_mapped,
        as_changed_private_map,
        lambda array, _: da.from_array(array, (7, 2, 3)),
        lambda array, _: torch.tensor(array),
        lambda array, _: array.astype(">f4"),
        lambda array, _: array.copy(),
    ],
)
def test_arrays_of_every_kind_are_read_and_never_written(convert, tmp_path):
    given = convert(X, tmp_path)
    program = traced(lambda x, labels: {"rows": x.mul_(2), "more": (x.sum(0), x.shape[0])})
    result = program.map(labels=LABELS, x=given, memory=500)
    rows, total = dask.compute(result["rows"], result["more"][0])
    np.testing.assert_array_equal(rows, X * 2)
    np.testing.assert_allclose(total, 2 * X.sum(0), atol=1e-5)
    assert result["more"][1] == ROWS
    np.testing.assert_array_equal(given[:], X)


def test_nothing_is_read_before_it_is_asked_for(tmp_path):
    def unreadable(block):
        raise OSError("read too early")

    lazy = traced(doubled).map(da.from_array(X).map_blocks(unreadable, meta=X), LABELS)
    with pytest.raises(OSError, match="too early"):
        lazy.compute()
    mapped = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "float32", (100_000, 30, 4))
    program = mt.trace(lambda x: (x * 2).sum(0), mt.spec("float32[batch, 30, 4]"))
    tracemalloc.start()
    total = program.map(mapped, memory="1MiB").compute(scheduler="sync")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert not total.any() and peak < mapped.nbytes / 10


def test_each_chunk_draws_its_own_numbers_and_all_share_the_others():
    program = traced(lambda x, labels: (torch.randn(x.shape[0], 2), x * 0 + torch.randn(4), F.dropout(x * 0 + 1)))

    def draw(seed):
        return program.map(X, LABELS, memory=2000, seed=seed)

    own, shared, dropped = dask.compute(*draw(1))
    assert draw(1)[0].numblocks[0] > 1 and len(np.unique(own)) == own.size
    assert (shared == shared[0, 0]).all() and len(np.unique(shared)) == 4
    assert set(np.unique(dropped)) == {0, 2}
    np.testing.assert_array_equal(draw(1)[0].compute(), own)
    assert not np.isin(draw(2)[0].compute(), own).any()
    unseeded = draw(None)[0]
    np.testing.assert_array_equal(unseeded.compute(), unseeded.compute())


def test_draws_after_a_seed_in_the_program_are_refused():
    def model(x, labels):
        torch.manual_seed(0)
        return torch.randn_like(x)

    with pytest.raises(mt.RunError, match="sets the state of the random generator"):
        traced(model).map(X, LABELS)


def test_checks_of_values_still_raise():
    def model(x, labels):
        torch._assert_async((labels < 3).all(), "a label is too large")
        return x

    with pytest.raises(mt.RunError, match="a label is too large"):
        traced(model).map(X, LABELS, memory=500)


def test_blas_has_one_thread_in_a_task_and_gets_its_own_back(monkeypatch):
    def threads():
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    seen = set()
    traced(doubled).map(X, LABELS, memory=1000).compute()
    monkeypatch.setitem(KERNELS, "mul.Tensor", lambda out, *_: seen.update(threads()))
    before = max(threads())
    # A thread that has set OpenBLAS's limit keeps others from changing it for as long as it lives.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(threadpool_limits, 2, "blas")
    traced(doubled).map(X, LABELS, memory=1000).compute(num_workers=4)
    after = threads()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(threadpool_limits, before, "blas")
    assert (seen, after) == ({1}, {2})


def test_weights_are_checked_before_any_task_runs(tmp_path):
    layer = nn.Linear(4, 2).requires_grad_(False)
    mt.trace(layer, mt.spec("float32[batch, 4]")).save(tmp_path / "layer.mtp")
    program = mt.load(tmp_path / "layer.mtp")
    with pytest.raises(mt.RunError, match="no data for"):
        program.map(X[:, 0])
    with pytest.raises(mt.RunError, match="lack bias"):
        program.map(X[:, 0], weights={"weight": layer.weight})
    doubles = {name: each.double() for name, each in layer.state_dict().items()}
    lazy = program.map(X[:, 0], weights=doubles, memory=100)
    np.testing.assert_allclose(lazy.compute(), layer(torch.tensor(X[:, 0])), atol=1e-6)


def test_wrong_calls_say_what_is_wrong():
    program = traced(doubled)
    with pytest.raises(mt.SizeError, match="no size named 'n'; the free sizes are: batch, seq"):
        program.map(X, LABELS, over="n")
    with pytest.raises(mt.RunError, match="axis 0 of labels must be batch = 23"):
        program.map(X, LABELS[:5])
    with pytest.raises(mt.RunError, match="shape of labels is not known"):
        program.map(X, da.from_array(LABELS)[da.from_array(LABELS) >= 0])
    with pytest.raises(mt.SpecError, match="cannot read"):
        program.map(X, LABELS, memory="much")


def test_run_says_to_use_map_for_a_dask_array():
    with pytest.warns(UserWarning, match=r"program\.map") as caught:
        np.testing.assert_array_equal(traced(doubled).run(da.from_array(X), LABELS), X * 2)
    assert caught[0].filename == __file__


@torch.no_grad()
def test_a_mixture_of_experts_with_padding_in_some_chunks():
    sizes = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2, num_key_value_heads=2)
    model = hf.MixtralModel(hf.MixtralConfig(vocab_size=9, num_hidden_layers=1, num_local_experts=4, **sizes)).eval()
    inputs = {"input_ids": torch.randint(9, (9, 5)), "attention_mask": torch.ones(9, 5, dtype=torch.long)}
    inputs["attention_mask"][7, 2:] = 0
    program = mt.trace(model, **{name: mt.spec("int64[batch, seq]") for name in inputs}, use_cache=False)
    lazy = program.map(**inputs, memory="8KiB").last_hidden_state
    assert lazy.numblocks[0] > 2
    np.testing.assert_allclose(lazy.compute(), model(**inputs).last_hidden_state, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_chunks_parts_of_a_sum_of_halves_are_not_rounded(dtype):
    x = torch.cat([torch.full([3000, 2], 301.0), torch.full([3000, 2], -300.0)]).to(dtype)
    x[0] += 64
    program = mt.trace(function(lambda x: (x.sum(0), x.mean(0))), mt.spec(f"{str(dtype)[6:]}[batch, 2]"))
    for got, expected in zip(program.map(x, memory="4KiB"), (x.sum(0), x.mean(0))):
        np.testing.assert_allclose(got.compute().astype("float32"), expected.float(), torch.finfo(dtype).eps)


def test_a_mean_over_millions_of_rows_is_accurate():
    x = np.full((4_000_000, 2), 0.1, "float32")
    mean = mt.trace(lambda x: x.mean(0), mt.spec("float32[batch, 2]")).map(x).compute()
    np.testing.assert_allclose(mean, x[0], 1e-6)
