"""Jagged nested tensors against eager."""

import pytest
import torch
import torch.nn.functional as F
from torch.nested import nested_tensor, nested_tensor_from_jagged

import metatensor as mt
from metatensor.torch import function
from tests.memory_oracle import real_peak

pytestmark = pytest.mark.filterwarnings("ignore")
SPECS = mt.spec("float32[total, 8]"), mt.spec("int64[batch + 1]"), mt.spec("float32[8, 8]")


def inputs(*lengths):
    return torch.randn(sum(lengths), 8), torch.tensor([0, *lengths]).cumsum(0), torch.randn(8, 8) / 3


def block(values, offsets, weight):
    x = F.layer_norm(F.linear(nested_tensor_from_jagged(values, offsets), weight.requires_grad_()), (8,))
    heads = x.unflatten(-1, (2, 4)).transpose(1, 2)
    x = x + F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)
    return x, x.mean(1), x.softmax(1).values(), torch.autograd.grad(x.to_padded_tensor(0.0).sin().sum(), weight)[0]


def test_a_block_is_decided_for_all_sizes_and_runs_after_saving(tmp_path):
    report = mt.check(function(block), *SPECS)
    assert report.ok and not report.constraints
    report.all_paths().save(tmp_path / "block.mtp")
    arrays = inputs(2, 5, 1, 3)
    (got, *others), (expected, *rest) = mt.load(tmp_path / "block.mtp").run(*arrays), block(*arrays)
    for own, other in zip([*got.unbind(), *others], [*expected.unbind(), *rest], strict=True):
        torch.testing.assert_close(torch.as_tensor(own), other, atol=1e-4, rtol=1e-4)


def test_the_peak_is_eagers():
    def pooled(values, offsets, weight):
        return F.linear(nested_tensor_from_jagged(values, offsets, max_seqlen=900), weight).relu().sum(1)

    estimate = mt.estimate_memory(function(pooled), *SPECS).at(total=1300, batch=3).total()
    assert estimate == pytest.approx(real_peak(pooled, *inputs(100, 900, 300)), rel=0.02)


def test_jagged_inputs_that_share_their_offsets_can_be_added():
    x = nested_tensor([torch.randn(2, 3), torch.randn(4, 3)], layout=torch.jagged)
    result = mt.trace(lambda x, y: x + y, x, x.sin()).run(x, x * 2, executor="torch")
    torch.testing.assert_close(result.unbind(), (x * 3).unbind())


def test_other_offsets_are_a_fault():
    def add(values, offsets, weight):
        return nested_tensor_from_jagged(values, offsets) + nested_tensor_from_jagged(values, offsets.clone())

    with pytest.raises(RuntimeError):
        add(*inputs(1, 2))
    assert mt.check(function(add), *SPECS).verdict == "fault"


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda x, offsets, weight: nested_tensor([x, weight]), "_nested_tensor_from_tensor_list"),
        (lambda x, offsets, weight: torch._nested_view_from_buffer_copy(x[0], offsets, offsets, offsets), "strided"),
        (lambda x, offsets, weight: nested_tensor_from_jagged(x.cuda(), offsets.cuda()), "not on a GPU"),
    ],
)
def test_the_rest_is_undecided_by_name(call, named):
    report = mt.check(function(call), *SPECS)
    assert report.verdict == "undecided" and named in str(report)
