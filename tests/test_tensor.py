"""MetaTensor's methods and functions against PyTorch's, named axes, and wrapper subclasses."""

import copy

import einops
import functorch.dim
import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import metatensor as mt
from examples import transformer, wrappers
from metatensor.torch import fake_mode, function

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


def test_the_number_0_names_the_first_gpu():
    x = mt.ones(2)
    made = x.cuda(0), x.cuda(None), x.to(0), x.to(device=0), x.new_tensor([1], device=0), mt.as_tensor([1], device=0)
    assert {each.device for each in made} == {"cuda:0"}
    with fake_mode():
        fake = torch.ones(2)
        made = fake.cuda(0), fake.new_tensor([1], device=0), torch.tensor([fake[0]], device=0)
    assert {each.device for each in made} == {torch.device("cuda", 0)}


def test_a_gpu_given_by_number_is_no_fault_of_the_model():
    report = mt.check(function(lambda x: x + torch.ones(1, device=0)), mt.spec("f32[n]@cuda"))
    assert not report.errors
    assert report.ok or "needs a real GPU" in str(report)


def test_einops_keeps_sizes_free():
    program = mt.trace(lambda x: einops.rearrange(x, "b (h p) c -> (b h) (p c)", p=4), mt.spec("f32[batch, n, 3]"))
    assert program.holds(batch=2, n=8) and not program.holds(batch=2, n=9)


def test_the_demo_runs(capsys):
    transformer.main()
    assert "needs seq <= 256" in capsys.readouterr().out


def attention(dims, q, k):
    batch, query, key, feature = dims
    weights = ((q[batch, query, feature] * k[batch, key, feature]).sum(feature) * 0.5).softmax(key)
    return (weights * k[batch, key, feature]).sum(key).order(batch, query, feature)


NAMED = [
    attention,
    lambda d, q, k: (q[d[0], d[1]] + k[d[2]][0]).order(d[2], (d[0], d[1])),
    lambda d, q, k: q[d[0]].amax(0).relu().order(d[0]),
    lambda d, q, k: (q[d[0]] @ k[d[1]].transpose(0, 1)).order(d[1], d[0]),
    lambda d, q, k: q[d[0], d[1]].mean((d[0], 0)).order(d[1]),
    lambda d, q, k: q.transpose(0, 1)[d[0]].softmax(d[0]).sum(0).order(d[0]),
    lambda d, q, k: q[d[0], d[1]][1:3].sum().order(d[1], d[0]),
]


@pytest.mark.parametrize("call", NAMED)
def test_named_axes_agree_with_functorch_dim(call):
    torch.manual_seed(0)
    q, k = torch.randn(2, 3, 4), torch.randn(2, 5, 4)
    got = mt.trace(lambda q, k: call(mt.dims("a b c d"), q, k), q.numpy(), k.numpy()).run(q, k)
    np.testing.assert_allclose(got, call(functorch.dim.dims(4), q, k), 1e-4, 1e-5, strict=True)


def test_named_attention_and_pixel_shuffle_agree_with_the_positional_ones():
    def shuffled(x):
        (batch, channel, height, width), down, right = (
            mt.dims("batch channel height width"),
            mt.Dim("down", 2, 2),
            mt.Dim("right", 2, 2),
        )
        return x[batch, (channel, down, right), height, width].order(batch, channel, (height, down), (width, right))

    x = torch.randn(3, 8, 2, 5)
    np.testing.assert_array_equal(
        mt.trace(shuffled, mt.spec("f32[batch, 8, height, width]")).run(x), torch.pixel_shuffle(x, 2)
    )
    program = mt.trace(
        lambda q, k: attention(mt.dims("batch query key feature"), q, k),
        mt.spec("f32[batch, query, 5]"),
        mt.spec("f32[batch, key, 5]"),
    )
    expected = torch.nn.functional.scaled_dot_product_attention(x[:, 0], x[:, :, 1], x[:, :, 1], scale=0.5)
    np.testing.assert_allclose(program.run(x[:, 0], x[:, :, 1]), expected, 1e-4, 1e-5)


def test_a_named_product_is_recorded_as_one():
    i, j, k = mt.dims("i j k")
    program = mt.trace(lambda a, b: (a[i, k] * b[k, j]).sum(k).order(i, j), mt.spec("f32[i, k]"), mt.spec("f32[k, j]"))
    assert mt.estimate_memory(program).at(i=100, j=100, k=100).peak == 3 * 100 * 100 * 4
    assert "mm" in [node.call.operator.name for node in program.nodes]


def test_one_dim_cannot_have_two_sizes():
    i = mt.Dim("i")
    for misuse in lambda: mt.empty(3)[i] + mt.empty(1)[i], lambda: mt.empty(3, 4)[i, i]:
        with pytest.raises(mt.ShapeError, match="i is bound to two sizes"):
            misuse()


RANDOM = np.random.default_rng(0)
DENSE, ENTRIES, AT = RANDOM.normal(size=(4, 4)).astype("f4"), np.float32([1, 2, 3, 4]), np.array([0, 3, 1, 1])
WRAPPED = {
    "logged": (lambda dense, entries, at: wrappers.Logged(dense, []), DENSE, 64),
    "diagonal": (lambda dense, entries, at: wrappers.Diagonal(entries), np.diag(ENTRIES), 16),
    "sparse": (
        lambda dense, entries, at: wrappers.Sparse((4, 4), at, mt.arange(4), entries),
        np.eye(4)[AT].T * ENTRIES,
        80,
    ),
    "quantised": (lambda dense, entries, at: wrappers.Quantised.of(dense), DENSE, 32),
    "nested": (lambda dense, entries, at: wrappers.Logged(wrappers.Diagonal(entries), []), np.diag(ENTRIES), 16),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_a_wrapper_has_its_shape_bytes_and_values(name):
    make, matrix, nbytes = WRAPPED[name]

    def use(dense, entries, at):
        wrapper = copy.deepcopy(make(dense, entries, at))
        assert (wrapper.shape, wrapper.dtype, wrapper.nbytes) == ((4, 4), "float32", nbytes)
        return [each.unwrap() if isinstance(each, mt.Wrapper) else each for each in (wrapper @ dense, wrapper.T + 1)]

    product, shifted = mt.trace(use, DENSE, ENTRIES, AT).run(DENSE, ENTRIES, AT)
    np.testing.assert_allclose(product, matrix @ DENSE, atol=0.03)
    np.testing.assert_allclose(shifted, matrix.T + 1, atol=0.03)


def test_a_wrapper_as_an_input_counts_its_inner_tensors():
    weight, log = wrappers.Quantised(mt.spec("int8[n, 64]"), mt.spec("f32[n, 1]")), []
    assert mt.estimate_memory(lambda weight: weight.shape, weight).at(n=10).peak == 10 * (64 + 4)
    assert type(wrappers.Logged(mt.empty(2), log).relu().sum()) is wrappers.Logged
    assert log == ["relu", "sum.dim_IntList"]


def test_a_wrapper_cannot_override_its_metadata():
    with pytest.raises(TypeError, match="Lying overrides shape"):
        type("Lying", (mt.Wrapper,), {"shape": property(lambda self: (1,))})


class Doubled(torch.Tensor):
    """A user's own subclass: it stores half of its value."""

    def __new__(cls, half):
        made = torch.Tensor._make_wrapper_subclass(cls, half.shape, dtype=half.dtype, device=half.device)
        made.stored = half
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*tree_map_only(cls, lambda each: each.stored * 2, args), **(kwargs or {}))


def test_pytorch_subclasses_work_over_fake_tensors():
    x = torch.randn(3, 4)
    inside = mt.trace(function(lambda x: Doubled(x).sum(1) + 1), mt.spec("f32[n, 4]"))
    given = mt.trace(function(lambda x: x.sum(1) + 1), Doubled(x))
    for program in inside, given:
        np.testing.assert_allclose(program.run(x), Doubled(x).sum(1) + 1, 1e-5)
