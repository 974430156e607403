"""Scratch on a GPU. Expected bytes are worked out by hand from the allocations in ATen's CUDA sources."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import metatensor as mt
from metatensor.hardware.scratch import scratch_of
from metatensor.symbolic import substitute
from metatensor.torch import fake_mode, function

pytestmark = pytest.mark.filterwarnings("ignore")
MIB = 2**20


def scratch(operator, call, *specs, card="a100-80gb", **sizes):
    """Of an operator's first call in a forward and a backward pass, with a gradient that lies as the result does."""

    def step(*inputs):
        y = call(*[each.detach().requires_grad_(each.is_floating_point()) for each in inputs])
        y.backward(torch.ones_like(y))

    with mt.gpu(card):
        program = mt.trace(function(step), *[mt.spec(f"{each}@cuda") for each in specs])
    node = next(node for node in program.nodes if node.operator == operator)
    return substitute(scratch_of(program._graph, sizes).nbytes[node.call], sizes)


def attention(query, key):
    query, key = query.transpose(1, 2), key.transpose(1, 2)
    return F.scaled_dot_product_attention(query, key, key, enable_gqa=True)


@pytest.mark.parametrize(
    ("card", "kernel", "dtype", "shared", "width", "expected"),
    [
        ("a100-80gb", "flash", "float16", 8, 64, 4 * 16 * 1024 * 65),
        ("a100-80gb", "flash", "float16", 2, 80, 4 * 16 * 1024 * 97 + 2 * 16 * 1000 * 80 * 2),
        ("a100-80gb", "flash", "float16", 8, 136, 4 * 16 * 1024 * 193),
        ("h100", "cudnn", "bfloat16", 2, 80, 4 * 16 * 1000 * 81 + 2 * 16 * 1000 * 80 * 2),
        ("t4", "efficient", "float16", 8, 80, 4 * 16 * (1024 * 128 + 1000)),
        ("t4", "efficient", "float16", 8, 256, 4 * 16 * (1024 * 256 + 12 * 64 * 512 + 1000)),
        ("t4", "efficient", "float32", 8, 64, 4 * 16 * (1024 * 64 + 1000)),
    ],
)
def test_attentions_backward_pass(card, kernel, dtype, shared, width, expected):
    specs = f"{dtype}[2, n, 8, {width}]", f"{dtype}[2, n, {shared}, {width}]"
    assert scratch(f"_scaled_dot_product_{kernel}_attention_backward", attention, *specs, card=card, n=1000) == expected


def test_flash_attention_copies_a_result_and_a_gradient_that_lie_head_by_head():
    def by_head(x):
        return F.scaled_dot_product_attention(x, x, x)

    nbytes = scratch("_scaled_dot_product_flash_attention_backward", by_head, "float16[2, 8, n, 64]", n=1024)
    assert nbytes == 16 * 1024 * (4 * 65 + 2 * 2 * 64)


def test_flash_attention_splits_the_keys_only_for_few_queries():
    specs = "float16[1, q, 32, 128]", "float16[1, k, 32, 128]"
    few, many = (scratch("_scaled_dot_product_flash_attention", attention, *specs, q=q, k=8192) for q in (1, 4096))
    assert (few, many) == (6 * 32 * 129 * 4, 0)


def test_softmaxs_backward_pass_has_a_full_size_temporary_and_log_softmaxs_none():
    assert scratch("_softmax_backward_data", lambda x: x.softmax(1), "float16[n, 100]", n=7) == 1400
    assert scratch("_log_softmax_backward_data", lambda x: x.log_softmax(1), "float16[n, 100]", n=7) == 0


@pytest.mark.parametrize(
    ("rows", "count", "sums"),
    [(50000, 3072, 0), (50000, 4000, 4400 * 768 * 4), (50000, 100000, 60000 * 768 * 4), (2, 100000, 2 * 768 * 4)],
)
def test_embeddings_backward_pass(rows, count, sums):
    nbytes = scratch("embedding_dense_backward", F.embedding, "int64[n]", f"bfloat16[{rows}, 768]", n=count)
    assert sums <= nbytes <= (sums and sums + 7 * 8 * count)


@pytest.mark.parametrize(("rows", "blocks"), [(1020, 0), (1024, 16), (8192, 54), (131072, 128)])
def test_a_long_sum_over_rows_is_staged(rows, blocks):
    nbytes = scratch("sum.dim_IntList", lambda x: x.sum(0), "float16[n, 4096]", n=rows)
    assert nbytes == 4 * 4096 * blocks * 32 * 4
    assert scratch("sum.dim_IntList", lambda x: x.sum(1), "float16[n, 4096]", n=rows) == 0


@pytest.mark.parametrize(("rows", "length", "each"), [(256, 4096, 0), (1, 5000, 20), (8, 5000, 32), (256, 5000, 20)])
def test_sorting_long_rows(rows, length, each):
    nbytes = scratch("sort", lambda x: x.sort().values, "float32[rows, n]", rows=rows, n=length)
    assert nbytes == rows * length * each


def test_a_batched_product_copies_the_whole_batch():
    assert scratch("bmm", lambda x: x[:, ::2, ::2].bmm(x[:, :8, :8]), "float32[n, 16, 16]", n=5) == 5 * 8 * 8 * 4


def test_the_gradient_of_indexing_sorts_the_indices():
    assert scratch("index_put", lambda x, rows: x[rows], "float32[9, 4]", "int64[n]", n=100) == 6 * 800


@pytest.mark.parametrize(
    ("card", "dtype", "memory_format", "elements"),
    [
        ("a100-80gb", "float32", torch.contiguous_format, 2 * 4 * 100 + 16 * 4 * 9 + 2 * 16 * 64),
        ("t4", "float16", torch.contiguous_format, 2 * 8 * 100 + 16 * 8 * 9 + 2 * 16 * 64),
        ("t4", "float16", torch.channels_last, 0),
        ("t4", "float32", torch.contiguous_format, 0),
        ("t4", "bfloat16", torch.contiguous_format, 3 * 9 * 64),
    ],
)
def test_a_convolution_is_copied_for_tensor_cores(card, dtype, memory_format, elements):
    def convolve(*operands):
        return F.conv2d(*[each.contiguous(memory_format=memory_format) for each in operands])

    nbytes = scratch("convolution", convolve, f"{dtype}[n, 3, 10, 10]", f"{dtype}[16, 3, 3, 3]", card=card, n=2)
    assert nbytes == elements * getattr(torch, dtype).itemsize


def test_a_modelled_workspace_is_stated_for_a_gpu_only():
    def stated(device):
        specs = mt.spec(f"float32[n, 3, 8, 8]@{device}"), mt.spec(f"float32[4, 3, 3, 3]@{device}")
        sentences = mt.estimate_memory(function(F.conv2d), *specs).at(n=2).assumptions
        return [sentence for sentence in sentences if "convolution workspace" in sentence]

    assert len(stated("cuda")) == 1 and stated("cpu") == []


# pytorch/pytorch#2895 gives these for 25,000 steps in all, through four layers of 320 units.
@pytest.mark.parametrize(("kind", "reserve"), [(nn.LSTM, 736_000_000), (nn.GRU, 864_000_000)])
@pytest.mark.parametrize("steps", ["seq", "1000"])
def test_a_recurrent_layer_keeps_cudnns_reserve(kind, reserve, steps):
    def forward_and_hold(layer, x):
        output, _ = layer(x)
        return output, x.new_empty(2**28)

    with fake_mode():
        layer = kind(123, 320, 4).cuda()
    memory = mt.estimate_memory(function(forward_and_hold), layer, mt.spec(f"float32[{steps}, 25, 123]@cuda"))
    at = memory.at(**({"seq": 1000} if steps == "seq" else {}))
    output = 25000 * 320 * 4
    assert at.by_kind["activations"] - 2**30 - output == pytest.approx(reserve, abs=MIB)
