"""Habits of real model code, each compared with eager. An answer may be undecided, but never wrong."""

import copy
import functools
import logging
import math
import numbers
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metatensor as mt
import metatensor.numpy
import metatensor.torch

GRID = [(1, 1), (1, 4), (2, 1), (2, 6), (3, 9)]
logger = logging.getLogger(__name__)

TORCH_IDIOMS = []  # functions and module classes that take float32[b, n, 4]
NUMPY_IDIOMS = []  # functions that take float64[b, n]


def torch_idiom(idiom):
    TORCH_IDIOMS.append(idiom)
    return idiom


def numpy_idiom(idiom):
    NUMPY_IDIOMS.append(idiom)
    return idiom


# Arithmetic on sizes


@torch_idiom
def drop_path(x):
    survival = 1.0  # every sample survives, so that values can be compared
    per_sample = (len(x),) + (1,) * (x.ndim - 1)
    return x * x.new_empty(per_sample).bernoulli_(survival).div_(survival)


@torch_idiom
def window_padding(x):
    _, length, width = x.shape
    missing = -length % 4
    if missing:
        x = F.pad(x, (0, 0, 0, missing))
    windows = x.reshape(-1, 4, width).softmax(1)
    batch = int(windows.shape[0] / ((length + missing) / 4))
    return windows.view(batch, -1, width)[:, :length]


@torch_idiom
def make_divisible(x):
    wanted = x.shape[1] * 0.75
    rounded = max(2, int(wanted + 1) // 2 * 2)
    if rounded < 0.9 * wanted:
        rounded += 2
    return F.adaptive_avg_pool1d(x.transpose(1, 2), rounded)


@torch_idiom
def same_padding(x):
    length = x.size(1)
    total = max((math.ceil(length / 2) - 1) * 2 + 3 - length, 0)
    return F.max_pool1d(F.pad(x.mT, [total // 2, total - total // 2]), 3, 2)


@torch_idiom
def letterbox(x):
    ratio = min(6 / x.shape[1], 1.0)
    length = round(x.shape[1] * ratio)
    margin = (6 - length) / 2
    return F.pad(F.interpolate(x.mT, size=length), (round(margin - 0.1), round(margin + 0.1)))


@torch_idiom
def flatten_by_numpy_product(x):
    return x.view(-1, int(np.prod(x.shape[1:]))) / np.sqrt(x.shape[1])


@torch_idiom
def keep_a_share_of_patches(x):
    kept = int(x.shape[1] * (1 - 0.6))
    order = x[..., 0].argsort(dim=1)[:, :kept]
    return x.gather(1, order[..., None].repeat(1, 1, 4)).amax(1)


@torch_idiom
def pad_to_power_of_two(x):
    length = 2 ** math.ceil(math.log2(x.shape[1]))
    return torch.fft.rfft(x, n=length, dim=1).abs()


@torch_idiom
def pad_by_bit_length(x):
    length = 1 << (x.shape[1] - 1).bit_length()
    return F.pad(x, (0, 0, 0, length - x.shape[1]))


@torch_idiom
def segments_by_divmod(x):
    whole, rest = divmod(x.size(1), 3)
    body, tail = x.split([whole * 3, rest], dim=1)
    return body.unflatten(1, (whole, 3)).sum((1, 2)) + tail.sum(1)


@torch_idiom
def groups_by_gcd(x):
    return F.group_norm(x, math.gcd(x.shape[1], 4))


@torch_idiom
def chunked_feed_forward(x):
    return torch.cat([x[:, start : start + 4].tanh() for start in range(0, x.shape[1], 4)], 1)


@torch_idiom
def scale_by_log_of_length(x):
    length = x.shape[1]
    scale = math.log(length, 4) if length > 4 else 1
    return x * scale * length**-0.5 + torch.tensor(x.shape[:2]).float().prod()


# Tests of types and shapes


@torch_idiom
def pair_from_number(x):
    size = x.shape[1] + 1
    if isinstance(size, numbers.Integral):
        size = (size, size)
    return F.interpolate(x[:, None], size=tuple(size))


@torch_idiom
def dispatch_by_match(x):
    match x.shape:
        case (_, 1, _):
            return x[:, 0]
        case (_, int(length), _):
            return x.sum(1) / length
    return x


@torch_idiom
def resize_unless_shapes_agree(x):
    skip = x.mT
    coarse = F.avg_pool1d(skip, 2).repeat_interleave(2, -1)
    if coarse.shape[2:] != skip.shape[2:]:
        coarse = F.interpolate(coarse, size=skip.shape[2:])
    return coarse + skip


@torch_idiom
def assert_with_message(x):
    batch, length, _ = x.size()
    assert length <= 8, f"{length} tokens are more than the block holds"
    if batch not in (1, 2):
        raise ValueError("a batch of {} in {}".format(batch, tuple(x.shape)))  # noqa: UP032
    return x + torch.arange(length)[:, None]


@torch_idiom
def view_or_else_pad(x):
    try:
        pairs = x.view(x.shape[0], x.shape[1] // 2, 8)
    except RuntimeError:
        pairs = torch.cat([x, x[:, -1:]], 1).view(x.shape[0], -1, 8)
    return pairs.mean(1)


@torch_idiom
def squeeze_then_mend_rank(x):
    scores = x.mean(-1).squeeze()
    while scores.dim() < 2:
        scores = scores.unsqueeze(0)
    return scores.softmax(-1)


# Values


@torch_idiom
def filter_detections(x):
    boxes = x.flatten(0, 1)
    boxes = boxes[boxes[:, 0] > 0.3]
    if not boxes.shape[0]:
        return x.new_zeros((0, 4))
    return boxes[boxes[:, 0].argsort(descending=True)[:3]]


@torch_idiom
def greedy_suppression(x):
    centres = x[0, :, 0]
    order, kept = centres.argsort(), []
    while order.numel() > 0:
        kept.append(order[0])
        order = order[1:][(centres[order[1:]] - centres[order[0]]).abs() > 0.8]
    return centres[torch.stack(kept)]


@torch_idiom
def length_mask(x):
    lengths = (x[..., 0] > 0).sum(1).clamp(min=1)
    longest = lengths.max().item()
    mask = torch.arange(longest)[None] < lengths[:, None]
    return (x[:, :longest] * mask[..., None]).sum(1) / lengths[:, None]


@torch_idiom
def split_by_counts(x):
    rows = x.flatten(0, 1)
    owner = (rows[:, 0] > 0).long()
    counts = torch.bincount(owner, minlength=2).tolist()
    parts = rows[owner.argsort(stable=True)].split(counts)
    return torch.cat([part * (index + 1) for index, part in enumerate(parts)])


@torch_idiom
def pool_by_graph(x):
    nodes = x.flatten(0, 1)
    graph = nodes.argmax(1)
    count = int(graph.max()) + 1 if graph.numel() else 0
    return nodes.new_zeros(count, 4).index_add_(0, graph, nodes)


@torch_idiom
def clamp_if_not_finite(x):
    x = x.log()
    if torch.isinf(x).any() or torch.isnan(x).any():
        x = x.nan_to_num(0.0).clamp(-1, 1)
    return x


@torch_idiom
def loss_over_positives(x):
    positive = x[..., 0] > 0.5
    count = max(positive.sum().item(), 1)
    return x[positive].square().sum() / count


@torch_idiom
def mean_of_each_label(x):
    rows = x.flatten(0, 1)
    labels = rows.argmax(1)
    return torch.stack([rows[labels == label].mean(0) for label in labels.unique()])


@torch_idiom
def log_and_warn(x):
    logger.debug("got %s with a mean of %.3f", x.shape, x.mean().item())
    if x.shape[1] % 2:
        warnings.warn(f"the last of {x.shape[1]} frames is dropped", stacklevel=1)
        x = x[:, :-1]
    return x[:, ::2] - x[:, 1::2]


# State


@torch_idiom
class GrowingMask(nn.Module):
    def __init__(self):
        super().__init__()
        self.mask = torch.empty(0)

    def forward(self, x):
        length = x.size(1)
        if self.mask.size(0) < length:
            self.mask = torch.full([length, length], -math.inf).triu(1)
        return (x @ x.mT + self.mask[:length, :length]).softmax(-1)


@torch_idiom
class GridsByShape(nn.Module):
    def __init__(self):
        super().__init__()
        self.grids, self.shape = {}, None

    def forward(self, x):
        if self.shape != x.shape:
            self.shape = x.shape
        key = f"{x.shape[1]}_{x.device}"
        if key not in self.grids:
            self.grids[key] = torch.linspace(0, 1, x.shape[1])[:, None]
        return x + self.grids[key]


@torch_idiom
class WarmUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("centre", torch.zeros(4))
        self.seen = 0

    def forward(self, x):
        self.steps += 1
        self.seen += x.shape[0]
        if self.steps == 1:
            self.centre.copy_(x.mean((0, 1)))
        return (x - self.centre) * min(1.0, self.steps.item() / 10) / self.seen


@torch_idiom
class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(4, 4))
        self.register_buffer("cursor", torch.tensor([2]))

    def forward(self, x):
        start = int(self.cursor)
        self.keys[start : start + len(x)] = x.mean(1)
        self.cursor[0] = (start + len(x)) % 4
        return self.keys + self.cursor


# NumPy


@numpy_idiom
def standardise(x):
    x = np.asarray(x, dtype=float)
    if x.shape[0] < 2:
        raise ValueError("%d sample is too few" % x.shape[0])  # noqa: UP031
    spread = x.std(axis=0, ddof=1)
    spread[spread == 0] = 1
    return (x - x.mean(axis=0)) / spread


@numpy_idiom
def hold_out_a_share(x):
    held = int(np.ceil(0.25 * x.shape[1]))
    train, test = np.split(x, [x.shape[1] - held], axis=1)
    return train.max(1) - test.mean(1)


@numpy_idiom
def one_hot_of_classes(x):
    classes, codes = np.unique(x.argmax(1), return_inverse=True)
    return np.eye(len(classes))[codes]


@numpy_idiom
def pad_or_trim(x):
    if x.shape[-1] > 5:
        x = x.take(range(5), axis=-1)
    widths = [(0, 0)] * x.ndim
    widths[-1] = (0, 5 - x.shape[-1])
    return np.pad(x, widths)


@numpy_idiom
def components_for_variance(x):
    energy = np.sort((x**2).sum(0))[::-1]
    count = np.searchsorted(np.cumsum(energy) / energy.sum(), 0.8) + 1
    return x[:, :count]


@numpy_idiom
def iterate_until_close(x):
    guess = np.ones_like(x)
    for _ in range(3):
        better = (guess + np.abs(x) / guess) / 2
        if np.linalg.norm(better - guess) < 0.2:
            break
        guess = better
    return guess


@numpy_idiom
def moving_average(x):
    width = int(np.clip(x.shape[1] // 2, 1, 3))
    return np.convolve(x[0], np.ones(width) / width, mode="valid")


@numpy_idiom
def hits_or_default(x):
    (hits,) = np.where(x[0] > 0.5)
    if hits.size == 0:
        return np.array([-1.0, x.shape[1]])
    return np.array([hits[0], hits[-1] + 1], dtype=float)


IDIOMS = TORCH_IDIOMS + NUMPY_IDIOMS
# Values decide how often these go round, so `holds` cannot tell either.
LOOPS_ON_VALUES = {mean_of_each_label, greedy_suppression}
# Those that `check` cannot decide for all sizes at once. The others must stay decided.
UNDECIDED = {
    # Python needs a size as a plain number.
    dispatch_by_match,
    GridsByShape,
    *LOOPS_ON_VALUES,
}
each_idiom = pytest.mark.parametrize("idiom", IDIOMS, ids=lambda idiom: idiom.__name__)


def instance(idiom):
    return idiom() if isinstance(idiom, type) else idiom


def target(idiom):
    """What the API takes for an idiom: a model and the spec of its input."""
    if idiom in NUMPY_IDIOMS:
        return metatensor.numpy.function(idiom), mt.spec("float64[b, n]")
    model = idiom() if isinstance(idiom, type) else metatensor.torch.function(idiom)
    return model, mt.spec("float32[b, n, 4]")


def data(idiom, b, n):
    random = np.random.default_rng([b, n])
    if idiom in NUMPY_IDIOMS:
        return random.normal(size=(b, n))
    return random.normal(size=(b, n, 4)).astype("float32")


def eager(idiom, b, n):
    """Eager's result, or None if it fails."""
    x = data(idiom, b, n)
    try:
        return np.asarray(instance(idiom)(x if idiom in NUMPY_IDIOMS else torch.from_numpy(x)))
    except (AssertionError, IndexError, RuntimeError, ValueError):
        return None


@functools.cache
def checked(idiom):
    return mt.check(*target(idiom))


pytestmark = pytest.mark.filterwarnings("ignore:the last of")


@each_idiom
def test_check_agrees_with_eager(idiom):
    report = checked(idiom)
    works = {(b, n): eager(idiom, b, n) is not None for b, n in GRID}
    assert any(works.values())
    # PyTorch 2.6 branches on whether a slice is the whole axis, which the solver cannot settle for these sizes.
    is_undecided = idiom in UNDECIDED or (idiom is window_padding and torch.__version__ < "2.7")
    assert report.verdict == ("undecided" if is_undecided else "ok"), str(report)
    assert "InternalError" not in str(report)
    for (b, n), expected in works.items():
        answer = report.holds(b=b, n=n)
        assert answer is expected or (answer is None and idiom in LOOPS_ON_VALUES), (b, n, str(report))


@each_idiom
def test_run_gives_eagers_values_and_refuses_where_eager_fails(idiom):
    program = checked(idiom).program
    for b, n in GRID:
        x, expected = data(idiom, b, n), eager(idiom, b, n)
        if expected is None:
            with pytest.raises(mt.RunError):
                program.run(x)
        else:
            np.testing.assert_allclose(program.run(x), expected, 1e-4, 1e-5, strict=True, err_msg=f"{b=}, {n=}")


@each_idiom
def test_there_is_a_peak_wherever_eager_works(idiom):
    memory = mt.estimate_memory(*target(idiom))
    for b, n in GRID:
        if eager(idiom, b, n) is not None:
            assert memory.at(b=b, n=n).peak >= data(idiom, b, n).nbytes


@pytest.mark.parametrize("idiom", [idiom for idiom in IDIOMS if isinstance(idiom, type)])
def test_the_model_is_left_as_it_was(idiom):
    model, x = target(idiom)
    before = repr(vars(copy.deepcopy(model)))
    mt.check(model, x).program.run(data(idiom, 2, 6))
    mt.estimate_memory(model, x).at(b=2, n=6)
    assert repr(vars(model)) == before


def test_an_error_has_the_number_that_a_buffer_gives():
    assert "axis 0 has size 3, and only size 1 can expand to 2\n" in str(checked(Queue))
