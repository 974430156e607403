"""Linear layers and embeddings."""

from __future__ import annotations

from ...core.checks import require
from ...runtime.errors import ArgumentValueError
from ...symbolic import Size, product
from .. import creation, decompositions
from ..adapter import call, tensor_from
from ..tensor import MetaTensor
from .arguments import option_index


def linear(input: MetaTensor, weight: MetaTensor, bias: MetaTensor | None = None) -> MetaTensor:
    """`input @ weight.T + bias`, for a weight of shape (out, in)."""
    if bias is None:
        return input @ weight.t()
    if weight.ndim != 2:
        return input @ weight.t() + bias
    rows = input if input.ndim == 2 else input.reshape(product(input.shape[:-1]), input.shape[-1])
    result = tensor_from("addmm", bias, rows, weight.t())
    return result if input.ndim == 2 else result.view(*input.shape[:-1], weight.shape[0])


def bilinear(input1: MetaTensor, input2: MetaTensor, weight: MetaTensor, bias: MetaTensor | None = None) -> MetaTensor:
    """For each output feature k, `input1 @ weight[k] @ input2 + bias[k]`, over the inputs' last axes."""
    left, right = (operand.reshape(-1, operand.shape[-1]) for operand in (input1, input2))
    result = tensor_from("_trilinear", left, weight, right, [1, 3], [0], [1, 2], [2, 3]).view(*input1.shape[:-1], -1)
    return result if bias is None else result + bias


def embedding(input: MetaTensor, weight: MetaTensor, padding_idx: int | None = None) -> MetaTensor:
    """The rows of `weight` at the indices `input`. `padding_idx` concerns only gradients, so it has no effect."""
    return tensor_from("embedding", weight, input)


def embedding_bag(
    input: MetaTensor,
    weight: MetaTensor,
    offsets: MetaTensor | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: MetaTensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> MetaTensor:
    """The sum, mean or maximum of each bag of embeddings.

    A bag is a row of a 2-D input, or starts at one of `offsets` in a 1-D input.
    """
    require(
        (input.ndim == 2) == (offsets is None),
        "embedding_bag: offsets go with a 1-D input, and only with that",
        error=ArgumentValueError,
    )
    if offsets is None:
        offsets = creation.arange(input.shape[0], dtype=input.dtype, device=input.device) * input.shape[1]
        include_last_offset = False
    mode_code = option_index("mode", mode, ("sum", "mean", "max"))
    if per_sample_weights is not None:
        per_sample_weights = per_sample_weights.flatten()
    padding = -1 if padding_idx is None else padding_idx % weight.shape[0]
    scale_grad_by_freq = sparse = False
    options = scale_grad_by_freq, mode_code, sparse, per_sample_weights, include_last_offset, padding
    result: MetaTensor = call("_embedding_bag_forward_only", weight, input.flatten(), offsets, *options)[0]
    return result


def one_hot(tensor: MetaTensor, num_classes: Size = -1) -> MetaTensor:
    """A new last axis of `num_classes` with a 1 at each index. With -1, the largest index decides that size."""
    return decompositions.one_hot(tensor, num_classes, in_place=False)
