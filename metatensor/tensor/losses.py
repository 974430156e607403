"""Distances and losses, with the arguments of `torch.nn.functional`."""

from __future__ import annotations

from ..core.operands import require_shape
from ..symbolic import product
from .adapter import call, tensor_from
from .arithmetic import where
from .decompositions import along_channels
from .layers.arguments import option_index
from .layers.normalization import normalize
from .shaping import broadcast_tensors
from .tensor import MetaTensor


def _reduction_code(reduction: str) -> int:
    """The number by which ATen knows a reduction. An unknown one is refused."""
    return option_index("reduction", reduction, ("none", "mean", "sum"))


def _reduced(losses: MetaTensor, reduction: str) -> MetaTensor:
    _reduction_code(reduction)
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


def cosine_similarity(x1: MetaTensor, x2: MetaTensor, dim: int = 1, eps: float = 1e-8) -> MetaTensor:
    """The cosine of the angle between the vectors along `dim`, after broadcasting."""
    left, right = (normalize(operand, 2, dim, eps) for operand in broadcast_tensors(x1, x2))
    return (left * right).sum(dim)


def pairwise_distance(
    x1: MetaTensor, x2: MetaTensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> MetaTensor:
    """The `p`-norm of `x1 - x2 + eps` along the last axis."""
    return (x1 - x2 + eps).norm(p, -1, keepdim)


def pdist(input: MetaTensor, p: float = 2.0) -> MetaTensor:
    """The `p`-norm distances between all pairs of a matrix's n rows, as a vector of `n * (n - 1) // 2`."""
    return tensor_from("_pdist_forward", input, p)


def cdist(x1: MetaTensor, x2: MetaTensor, p: float = 2.0) -> MetaTensor:
    """The `p`-norm distance from each row of `x1` to each row of `x2`.

    Unlike PyTorch's, it has no `compute_mode`: it is one operator for any number of rows.
    """
    return tensor_from("_cdist_forward", x1, x2, p, None)


def mse_loss(input: MetaTensor, target: MetaTensor, *, reduction: str = "mean") -> MetaTensor:
    """The squared differences, reduced by "mean", "sum" or "none"."""
    return tensor_from("mse_loss", input, target, _reduction_code(reduction))


def l1_loss(input: MetaTensor, target: MetaTensor, *, reduction: str = "mean") -> MetaTensor:
    """The absolute differences, reduced by "mean", "sum" or "none"."""
    return _reduced((input - target).abs(), reduction)


def smooth_l1_loss(input: MetaTensor, target: MetaTensor, *, reduction: str = "mean", beta: float = 1.0) -> MetaTensor:
    """For each difference d, `d**2 / (2 * beta)` if it is within `beta`, else `abs(d) - beta / 2`; then reduced."""
    return tensor_from("smooth_l1_loss", input, target, _reduction_code(reduction), beta)


def huber_loss(input: MetaTensor, target: MetaTensor, reduction: str = "mean", delta: float = 1.0) -> MetaTensor:
    """For each difference d, `d**2 / 2` if it is within `delta`, else `delta * (abs(d) - delta / 2)`; then reduced."""
    return tensor_from("huber_loss", input, target, _reduction_code(reduction), delta)


def binary_cross_entropy(
    input: MetaTensor, target: MetaTensor, weight: MetaTensor | None = None, *, reduction: str = "mean"
) -> MetaTensor:
    """`-(target * log(input) + (1 - target) * log(1 - input))` for probabilities; then weighted and reduced."""
    require_shape(target._layout, input.shape, "the target")
    return tensor_from("binary_cross_entropy", input, target, weight, _reduction_code(reduction))


def binary_cross_entropy_with_logits(
    input: MetaTensor,
    target: MetaTensor,
    weight: MetaTensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: MetaTensor | None = None,
) -> MetaTensor:
    """`binary_cross_entropy` of `sigmoid(input)`, without overflow. `pos_weight` scales the positive term."""
    require_shape(target._layout, input.shape, "the target")
    return tensor_from(
        "binary_cross_entropy_with_logits", input, target, weight, pos_weight, _reduction_code(reduction)
    )


def kl_div(input: MetaTensor, target: MetaTensor, *, reduction: str = "mean", log_target: bool = False) -> MetaTensor:
    """`target * (log(target) - input)`, where `input` holds log-probabilities.

    "batchmean" divides the sum by the batch.
    """
    losses = target.exp() * (target - input) if log_target else target.xlogy(target) - target * input
    return losses.sum() / input.shape[0] if reduction == "batchmean" else _reduced(losses, reduction)


def nll_loss(
    input: MetaTensor,
    target: MetaTensor,
    weight: MetaTensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> MetaTensor:
    """Minus the log-probability that `input` gives each target class. Targets equal to `ignore_index` do not count."""
    options = weight, _reduction_code(reduction), ignore_index
    if input.ndim <= 2:
        return call("nll_loss_forward", input, target, *options)[0]  # type: ignore[no-any-return]
    require_shape(target._layout, (input.shape[0], *input.shape[2:]), "the target")
    area = product(input.shape[2:])
    loss: MetaTensor = call(
        "nll_loss2d_forward", input.reshape(*input.shape[:2], 1, area), target.reshape(-1, 1, area), *options
    )[0]
    return loss.view(target.shape) if reduction == "none" else loss


def cross_entropy(
    input: MetaTensor,
    target: MetaTensor,
    weight: MetaTensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> MetaTensor:
    """The loss of logits along axis 1, or of one vector of them, against class indices or probabilities."""
    axis = min(input.ndim - 1, 1)
    scores, classes = input.log_softmax(axis), input.shape[axis]
    if target.dtype.is_integer and not label_smoothing:
        return nll_loss(scores, target, weight, ignore_index=ignore_index, reduction=reduction)
    weighted = scores if weight is None else scores * along_channels(weight, input.ndim)
    if not target.dtype.is_integer:
        require_shape(target._layout, input.shape, "the target")
        return _reduced(-(weighted * (target * (1 - label_smoothing) + label_smoothing / classes)).sum(axis), reduction)
    is_counted = target != ignore_index
    losses = nll_loss(scores, target, weight, ignore_index=ignore_index, reduction="none") * (1 - label_smoothing)
    losses = losses - where(is_counted, weighted.sum(axis), 0.0) * (label_smoothing / classes)
    if reduction != "mean":
        return _reduced(losses, reduction)
    return losses.sum() / (is_counted if weight is None else weight[where(is_counted, target, 0)] * is_counted).sum()  # type: ignore[no-any-return]


def triplet_margin_loss(
    anchor: MetaTensor,
    positive: MetaTensor,
    negative: MetaTensor,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    *,
    reduction: str = "mean",
) -> MetaTensor:
    """`max(distance(anchor, positive) - distance(anchor, negative) + margin, 0)`, reduced."""
    gap = pairwise_distance(anchor, positive, p, eps) - pairwise_distance(anchor, negative, p, eps)
    return _reduced((gap + margin).relu(), reduction)


def margin_ranking_loss(
    input1: MetaTensor, input2: MetaTensor, target: MetaTensor, margin: float = 0, *, reduction: str = "mean"
) -> MetaTensor:
    """`max(margin - target * (input1 - input2), 0)` for targets of 1 or -1, reduced."""
    return _reduced((margin - target * (input1 - input2)).relu(), reduction)


def hinge_embedding_loss(
    input: MetaTensor, target: MetaTensor, margin: float = 1.0, *, reduction: str = "mean"
) -> MetaTensor:
    """`input` where the target is 1, and `max(margin - input, 0)` where it is -1; then reduced."""
    return _reduced(where(target != -1, input, 0.0) + where(target != 1, (margin - input).relu(), 0.0), reduction)


def cosine_embedding_loss(
    input1: MetaTensor, input2: MetaTensor, target: MetaTensor, margin: float = 0, *, reduction: str = "mean"
) -> MetaTensor:
    """`1 - cosine` where the target is 1, and `max(cosine - margin, 0)` where it is -1; then reduced."""
    cosine = cosine_similarity(input1, input2, -1)
    return _reduced(where(target == 1, 1 - cosine, 0.0) + where(target == -1, (cosine - margin).relu(), 0.0), reduction)


def soft_margin_loss(input: MetaTensor, target: MetaTensor, *, reduction: str = "mean") -> MetaTensor:
    """`log(1 + exp(-target * input))` for targets of 1 or -1, reduced."""
    return tensor_from("soft_margin_loss", input, target, _reduction_code(reduction))
