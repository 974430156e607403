"""MetaTensor's methods and functions against PyTorch's."""

import einops
import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import metatensor as mt
from examples import transformer

pytestmark = pytest.mark.filterwarnings("ignore")


class Torch:
    functional = torch.nn.functional

    def __getattr__(self, name):
        return getattr(torch, name)


def assign(x, key, value):
    x = x.clone()
    x[key] = value
    return x


# Each takes the library, an image of (2, 4, 6, 6) and a matrix of (6, 6).
CALLS = [
    lambda m, x, w: (x.diff(2, 1), x.rot90(3, (1, 2)), x.take_along_dim(x.argmax(1, True), 1), x.nanmean(1)),
    lambda m, x, w: (x.quantile(0.3, 2), x.quantile(0.5, keepdim=True), x.kthvalue(2).values, x.cummax(1).indices),
    lambda m, x, w: (x.long().mode().values, *x.aminmax(), x.dist(w), w.addr(w[0], w[1]), w[0].addmv(w, w[1])),
    lambda m, x, w: (
        x.clone().square_().log1p_().round_().clamp_min_(1),
        x.less(w).logical_or_(x > 1),
        w.new_tensor([1]),
    ),
    lambda m, x, w: (*x.chunk(4, 2), *x[:0].chunk(2), x.slice_scatter(x[:1], 0, 1), x.renorm(2, 1, 1.0)),
    lambda m, x, w: (
        m.functional.local_response_norm(x, 2, 0.1),
        m.functional.lp_pool2d(x, 2, 2),
        m.functional.softmin(m.functional.tanhshrink(x), 1),
        m.functional.dropout2d(x, 1.0),
        m.functional.affine_grid(x[:, 0, :2, :3], x.shape, False),
    ),
    lambda m, x, w: (
        m.functional.margin_ranking_loss(w, w.T, w.sign(), 0.2),
        m.functional.hinge_embedding_loss(w, w.T.sign()),
        m.functional.cosine_embedding_loss(w, w.T, w[0].sign(), 0.1),
        m.functional.soft_margin_loss(w, w.T.sign()),
    ),
    lambda m, x, w: (
        x + 1,
        2 - x,
        2 / x,
        x // 0.3,
        x % 2,
        2**x,
        x**2,
        -x,
        abs(x),
        x > 0,
        ~(x > 0) & (x < 1),
        x.long() << 1,
    ),
    lambda m, x, w: (
        x.add(w, alpha=2),
        x.div(w, rounding_mode="floor"),
        x.clamp(max=1),
        x.clamp(w, w + 1),
        x.lerp(w, 0.3),
        x.masked_fill(w > 0, 2),
        x.round(decimals=1),
        x.isfinite(),
    ),
    lambda m, x, w: (
        x.sum(),
        x.sum((1, 2), keepdim=True),
        x.mean(-1),
        x.prod(1),
        x.amax((0, 1)),
        x.max(),
        x.max(1),
        x.max(w),
        x.argmin(2),
        x.var(1),
        x.std(),
        x.std(False),
        x.norm("nuc", (1, 2), True),
        w.norm("nuc"),
        x.norm(),
        x.all(),
        x.any(1),
    ),
    lambda m, x, w: (
        x.cumsum(1),
        x.softmax(1),
        x.logsumexp(2),
        x.sort(1),
        x.topk(2),
        x.argsort(),
        x.median(1),
        x.count_nonzero(),
        x.cummax(1),
    ),
    lambda m, x, w: (
        x.view(2, -1),
        x.mT.reshape(-1),
        x.flatten(1, 2),
        x.unflatten(1, (2, 2)),
        x.permute(3, 0, 1, 2),
        x.movedim(1, -1),
        x[:1].squeeze(),
        w.T,
        w.expand(2, -1, -1),
        w.repeat(2, 1, 1),
    ),
    lambda m, x, w: (
        x.split(4, 2),
        x.chunk(3, 1),
        x.tensor_split(3, 1),
        x.unbind(),
        x.narrow(2, 1, 3),
        x.flip(1, 2),
        x.roll(1, 2),
        x.repeat_interleave(2, 1),
        w.diag(),
        w.tril(),
        w.diagonal(1),
        w.unfold(0, 2, 2),
    ),
    lambda m, x, w: (
        x[0],
        x[..., 1:4:2, None],
        x[:, [0, 2]],
        x[[0], :, [1, 2]],
        x[0, :, [1]],
        x[w[0].argmax() % 2],
        assign(x, (0, [1, 2]), 3),
        assign(x, x > 0, 0),
        assign(x, (..., 0), w[0]),
    ),
    lambda m, x, w: (
        w.gather(1, w.argsort()),
        w.scatter(1, w.argsort(), 1.0),
        w.scatter(1, w.argsort(), w),
        w.index_select(0, w.argmax(1)),
        w.index_add(0, w.argmax(1), w),
        m.where(w > 0, w, 0),
    ),
    lambda m, x, w: (
        x @ w,
        w @ x,
        x @ x,
        w[0] @ w,
        x @ w[0],
        w[0] @ w[1],
        w[0] @ x,
        m.einsum("bchw,wv->bv", x, w),
        m.einsum("ii", w),
        m.einsum("...ij,...jk", x, w),
        m.tensordot(x, w),
        m.outer(w[0], w[1]),
    ),
    lambda m, x, w: (
        m.cat([x, x], 1),
        m.stack([w, w], 1),
        m.hstack([w, w]),
        m.vstack([w[0], w]),
        m.dstack([w, w]),
        m.meshgrid(w[0], w[1, :2], indexing="ij"),
        m.cdist(w, w[:2]),
    ),
    lambda m, x, w: (
        m.arange(1, 5),
        m.linspace(0, 1, 3),
        m.eye(2),
        m.full((2,), 3),
        m.ones_like(x.mT),
        w.new_zeros(2, 3),
        x.double(),
        x.to(w.long()),
        m.as_tensor([1.5, 2]),
    ),
    lambda m, x, w: (
        m.functional.linear(x, w, w[0]),
        m.functional.conv2d(x, x[..., :3, :2], padding="same"),
        m.functional.conv1d(w, x[0, :, :, :2], stride=2),
        m.functional.conv_transpose2d(x[:, :2], x, stride=2),
    ),
    lambda m, x, w: (
        m.functional.max_pool2d(x, 2),
        m.functional.avg_pool1d(w, 2),
        m.functional.adaptive_avg_pool2d(x, (2, None)),
        m.functional.adaptive_max_pool3d(x, 2),
        m.functional.pixel_shuffle(x, 2),
        m.functional.unfold(x, 2),
    ),
    lambda m, x, w: (
        m.functional.layer_norm(x, (6,), w[0]),
        m.functional.rms_norm(x, (6,)),
        m.functional.group_norm(x, 2),
        m.functional.instance_norm(x),
        m.functional.batch_norm(x, None, None, training=True),
        m.functional.normalize(x),
    ),
    lambda m, x, w: [
        getattr(m.functional, name)(x)
        for name in [
            "relu",
            "gelu",
            "silu",
            "mish",
            "elu",
            "selu",
            "celu",
            "relu6",
            "hardswish",
            "softplus",
            "leaky_relu",
            "logsigmoid",
            "glu",
            "softsign",
        ]
    ],
    lambda m, x, w: (
        m.functional.scaled_dot_product_attention(x, x, x, w > -1),
        m.functional.scaled_dot_product_attention(w, w, w, is_causal=True),
        m.functional.embedding(w.argsort(), w),
        m.functional.embedding_bag(w.argsort()[:, :3], w),
        m.functional.one_hot(w.argmax(1), 6),
    ),
    lambda m, x, w: (
        [m.functional.pad(x, (1, 2, 0, 1), mode) for mode in ("constant", "reflect", "replicate", "circular")],
        [
            m.functional.interpolate(x, scale_factor=1.5, mode=mode)
            for mode in ("nearest", "bilinear", "bicubic", "area")
        ],
        m.functional.grid_sample(x, x[..., :2], align_corners=True),
    ),
    lambda m, x, w: (
        m.functional.cross_entropy(x, x.argmin(1)),
        m.functional.cross_entropy(w, w.argmin(1), w[0].abs(), label_smoothing=0.1),
        m.functional.cross_entropy(w, w.softmax(1)),
        m.functional.mse_loss(w, w.T),
        m.functional.l1_loss(w, w.T),
        m.functional.kl_div(w, w.softmax(1), reduction="batchmean"),
        m.functional.cosine_similarity(w, w.T),
        m.functional.pdist(w),
    ),
    lambda m, x, w: (
        m.linalg.inv(w),
        m.linalg.det(x),
        m.linalg.solve(w, x),
        m.linalg.svdvals(w),
        m.linalg.eigvalsh(w),
        m.linalg.norm(w, 1),
        m.linalg.matrix_norm(x, "nuc"),
        m.linalg.matrix_power(w, 3),
        m.linalg.matrix_rank(w),
        m.linalg.cholesky(w @ w.T),
    ),
    lambda m, x, w: (
        m.fft.fft(x, 8),
        m.fft.rfft2(x, norm="ortho"),
        m.fft.irfft(x),
        m.fft.ifftn(w),
        m.fft.hfft(w),
        m.fft.ihfft(w),
        m.fft.fftshift(w),
        m.fft.rfftfreq(6),
    ),
    lambda m, x, w: (
        einops.rearrange(x, "b (g c) h w -> g b (h w) c", g=2),
        einops.reduce(x, "b c h w -> b c", "max"),
        einops.repeat(w, "h w -> h n w", n=2),
        einops.einsum(w, w, "i j, j k -> i k"),
        einops.pack([x, x], "b * w")[0],
    ),
]


@pytest.mark.parametrize("executor", ["numpy", "torch"])
@pytest.mark.parametrize("call", CALLS)
def test_shapes_dtypes_and_values_are_pytorchs(call, executor):
    torch.manual_seed(0)
    x, w = torch.randn(2, 4, 6, 6), torch.randn(6, 6)
    got = mt.trace(lambda x, w: call(mt, x, w), x.numpy(), w.numpy()).run(x, w, executor=executor)
    for position, (ours, theirs) in enumerate(zip(tree_leaves(got), tree_leaves(call(Torch(), x, w)), strict=True)):
        np.testing.assert_allclose(
            np.asarray(ours), theirs.resolve_conj().numpy(), 2e-3, 2e-4, err_msg=f"result {position}", strict=True
        )


def test_activations_take_pytorchs_arguments_and_no_others():
    for x, functional in (torch.ones(2), torch.nn.functional), (mt.ones(2), mt.functional):
        assert functional.relu(x, True) is functional.elu(x, 2.0, True) is functional.selu(x, inplace=True) is x
        with pytest.raises(TypeError, match="slope"):
            functional.elu(x, slope=3)


def test_einops_keeps_sizes_free():
    program = mt.trace(lambda x: einops.rearrange(x, "b (h p) c -> (b h) (p c)", p=4), mt.spec("f32[batch, n, 3]"))
    assert program.holds(batch=2, n=8) and not program.holds(batch=2, n=9)


def test_the_demo_runs(capsys):
    transformer.main()
    assert "needs seq <= 256" in capsys.readouterr().out


def test_a_stable_sort_keeps_the_order_of_equal_elements():
    ties = torch.arange(300.0) % 3
    program = mt.trace(lambda x: x.argsort(descending=True, stable=True), mt.spec("f32[n]"))
    assert [node.operator for node in program.nodes] == ["sort.stable"]
    for executor in "numpy", "torch":
        order = program.run(ties.numpy(), executor=executor)
        assert order.tolist() == ties.argsort(descending=True, stable=True).tolist()
