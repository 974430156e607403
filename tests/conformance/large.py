"""The kernels that accumulate, on many elements. Eager in float64 is the truth.

`python -m tests.conformance.large [NAME...]` runs them at ten million elements, in float32 and both halves.
"""

import math
import sys

import numpy as np
import torch
import torch.nn.functional as F

import metatensor as mt
from metatensor.executors.arrays import to_numpy
from metatensor.torch import function

DTYPES = torch.float32, torch.float16, torch.bfloat16
# Units in the last place. Eager loses thousands in most of these cases.
ALLOWED_IN_FLOAT32 = 64


def zeros(x):
    return torch.zeros(len(x), dtype=torch.int64)


def classes(x):
    return torch.arange(len(x)) % 4


def near_one(x):
    """Factors that float32 holds exactly."""
    return 1 + ((x.detach() * 10).round() - 11.5) / 2**16


def image(x):
    """One image in channels-last order, with all the elements."""
    return x.view(1, -1, 500, 4).permute(0, 3, 1, 2)


def batch_norm(x, w):
    mean, variance = torch.zeros_like(w), torch.ones_like(w)
    return F.batch_norm(x, mean, variance, w, w * 2, training=True), mean, variance


def lstm(x, w):
    state, weight = [x.new_zeros(1, len(x) // 2, 1)] * 2, w.view(4, 1)
    parameters = [weight.expand(4, 4) / 8, weight / 2, w / 3, w / 4]
    return torch.lstm(x.view(2, -1, 4), state, parameters, True, 1, 0.0, True, False, False)[0]


# Functions of a tall matrix with four columns, and of a vector of four weights.
CASES = {
    "sum": lambda x, w: (
        (x / 64).sum(0),
        (x[:, ::2] / 256).sum(),
        (x.T / 64).sum(1),
        (x.view(-1, 2, 2) / 128).sum((0, 2)),
    ),
    "mean": lambda x, w: (x.mean(0), x.mean(), x[:, 1:].mean(), w.expand(len(x), 4).mean(0), x.nanmean(0)),
    "var": lambda x, w: (*torch.var_mean(x, 0), x.std(), x.T.std(1)),
    "var_far_from_zero": lambda x, w: (x.detach().round() + 100).var(0),
    "broadcast": lambda x, w: x * w + w,
    "prod": lambda x, w: near_one(x).prod(0),
    "norm": lambda x, w: (x.norm(dim=0), (x / 64).norm(1, 0), x.norm(), x.norm(3, 0), torch.dist(x, w)),
    "renorm": lambda x, w: x.renorm(2, 1, 100),
    "logsumexp": lambda x, w: x.logsumexp(0),
    "cumsum": lambda x, w: ((x / 64).cumsum(0), (x / 256).flatten().cumsum(0)),
    "cumprod": lambda x, w: near_one(x).cumprod(0),
    "logcumsumexp": lambda x, w: x.detach().logcumsumexp(0),
    "softmax": lambda x, w: (x.softmax(0), x.flatten().softmax(0)),
    "log_softmax": lambda x, w: x.log_softmax(0),
    "batch_norm": batch_norm,
    "batch_norm_channels_last": lambda x, w: batch_norm(image(x), w),
    "layer_norm_rows": lambda x, w: F.layer_norm(x + torch.arange(4), [4], w, w * 2),
    "layer_norm_whole": lambda x, w: (F.layer_norm(x, x.shape), F.layer_norm(x.T, x.shape[:1])),
    "rms_norm": lambda x, w: (F.rms_norm(x, [4], w), F.rms_norm(x.T, x.shape[:1])),
    "group_norm": lambda x, w: F.group_norm(image(x), 2, w, w * 2),
    "weight_norm": lambda x, w: torch._weight_norm(x, w[None] * 100, 1),
    "mse_loss": lambda x, w: (F.mse_loss(x[:, ::2], x[:, 1::2] / 3), F.huber_loss(x.T, x.T / 3)),
    "binary_cross_entropy": lambda x, w: F.binary_cross_entropy_with_logits(x.T, x.T.detach() / 2),
    "cross_entropy": lambda x, w: F.cross_entropy(x, classes(x), w.detach() / 64),
    "multi_margin_loss": lambda x, w: F.multi_margin_loss(x, classes(x)),
    "matmul": lambda x, w: (x.T @ (x / 64), x[:, 0] @ (x / 64), x.T @ (x[:, 0] / 64), x @ w),
    "dot": lambda x, w: (x.flatten() @ (x.flatten() / 256), torch.vdot(x[:, 0], x[:, 1] / 64)),
    "addbmm": lambda x, w: w.addbmm(x.view(-1, 4, 2), x.view(-1, 2, 4) / 64),
    "bilinear": lambda x, w: F.bilinear(x[:, :2], x[:, 2:], w.view(1, 2, 2)),
    "attention": lambda x, w: F.scaled_dot_product_attention(w.view(1, 1, 1, 4), *[x[None, None] - 1] * 2),
    "convolution": lambda x, w: F.conv2d(image(x), w.view(1, 4, 1, 1), w[:1]),
    "convolution_of_many": lambda x, w: F.conv1d(x.view(-1, 1, 500), w.view(1, 1, 4), w[:1]),
    "convolution_wide": lambda x, w: F.conv1d(x.view(-1, 1, 50_000), x.view(-1, 1, 50_000)[:1] / 64),
    "convolution_depthwise": lambda x, w: F.conv2d(x.view(-1, 4, 50, 50), x.view(-1, 1, 50, 50)[:4], groups=4),
    "avg_pool": lambda x, w: (F.avg_pool2d(image(x), image(x).shape[2:]), F.avg_pool2d(image(x), 25)),
    "adaptive_avg_pool": lambda x, w: (F.adaptive_avg_pool2d(image(x), 1), F.adaptive_avg_pool1d(x.T, 2)),
    "index_add": lambda x, w: w[None].index_add(0, zeros(x), x / 64),
    "index_put": lambda x, w: w[None].index_put([zeros(x)], x / 64, accumulate=True),
    "scatter_mean": lambda x, w: w.scatter_reduce(0, classes(x), x[:, 0].detach(), "mean").detach(),
    "gather": lambda x, w: (w[classes(x)], w.gather(0, classes(x))),
    "embedding": lambda x, w: F.embedding(zeros(x), w[None]),
    "embedding_bag": lambda x, w: F.embedding_bag(torch.arange(len(x))[None], x, mode="mean"),
    "segment_reduce": lambda x, w: torch.segment_reduce(x, "mean", lengths=torch.full([1], len(x))),
    "replication_pad": lambda x, w: F.pad(w[None], (0, x.numel()), "replicate"),
    "sparse": lambda x, w: torch.sparse_coo_tensor(zeros(x)[None], x.detach() / 64, (1, 4)).coalesce().values(),
    "histogram": lambda x, w: torch.histogram(x.detach(), w.detach().cumsum(0) - 1, weight=x.detach())[0],
    "cdist": lambda x, w: (torch.cdist(w[None] * 2, x, 3), torch.cdist(x.T[:2], x.T[2:] / 2, 1)),
    "lstm": lstm,
}


def with_gradients(case):
    """The results, and the gradients of their sum, with a seed whose roundings do not cancel."""

    def call(x, w):
        x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
        results = case(x, w)
        results = list(results) if isinstance(results, tuple) else [results]
        ends = [result for result in results if result.requires_grad]
        seeds = [(torch.arange(end.numel()) % 3 + 1).view(end.shape).to(end.dtype) * 0.003 for end in ends]
        gradients = torch.autograd.grad(ends, [x, w], seeds, allow_unused=True) if ends else []
        return [tensor.detach() for tensor in (*results, *gradients) if tensor is not None]

    return call


def error(got, truth, dtype):
    """The largest difference, in units of the last place of the largest true value."""
    truth, info = truth.numpy(), torch.finfo(dtype)
    difference = np.abs(to_numpy(got).astype(np.float64) - truth).max()
    return float(np.nan_to_num(difference / (max(np.abs(truth).max(), info.tiny) * info.eps), nan=math.inf))


def errors(name, elements, dtype=torch.float32):
    """Our error and eager's for each result. Few distinct values make the roundings lean one way."""
    levels = torch.randint(10, 14, (elements // 4, 4), generator=torch.Generator().manual_seed(0))
    inputs = (levels / 10).to(dtype), torch.tensor([0.7, 0.9, 1.1, 1.3], dtype=dtype)
    call = with_gradients(CASES[name])
    eager, truth = call(*inputs), call(*[tensor.double() for tensor in inputs])
    ours = mt.trace(function(call), *inputs).run(*inputs)
    return [(error(own, true, dtype), error(theirs, true, dtype)) for own, theirs, true in zip(ours, eager, truth)]


def is_accurate(found, dtype=torch.float32):
    """Halves are rounded after each operator, so there eager's error is the bar."""
    return all(ours <= (ALLOWED_IN_FLOAT32 if dtype is torch.float32 else max(2 * eager, 2)) for ours, eager in found)


def main(names):
    misses = 0
    for name in names or CASES:
        for dtype in DTYPES:
            try:
                found = errors(name, 10_000_000, dtype)
            except (NotImplementedError, TypeError):
                # There is no kernel for this dtype.
                continue
            misses += not is_accurate(found, dtype)
            shown = " ".join(f"{ours:.3g}/{eager:.3g}" for ours, eager in found)
            print("ok  " if is_accurate(found, dtype) else "MISS", name, dtype, shown, flush=True)
    return misses


if __name__ == "__main__":
    sys.exit(bool(main(sys.argv[1:])))
