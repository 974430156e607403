"""Sixty ways in which models compute with sizes, each compared with eager. Each takes float32[b, n, 4]."""

import bisect
import functools
import itertools
import math
import operator
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from math import ceil, floor, gcd, log, log2, prod, sqrt

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metatensor as mt

from .test_idioms import GRID, data, eager, target

IDIOMS = []


def idiom(function):
    IDIOMS.append(function)
    return function


# The math module


@idiom
def scale_by_imported_sqrt(x):
    return (x.mT @ x) / sqrt(x.shape[1])


@idiom
def pad_by_imported_ceil(x):
    length = ceil(x.shape[1] / 3) * 3
    return F.pad(x, (0, 0, 0, length - x.shape[1])).unflatten(1, (-1, 3)).mean(2)


@idiom
def crop_by_imported_floor(x):
    margin = floor(x.shape[1] / 4)
    return x[:, margin : x.shape[1] - margin].amax(1)


@idiom
def temperature_by_imported_log(x):
    return (x * log(x.shape[1] + 1) / log(512)).softmax(1)


@idiom
def flatten_by_imported_prod(x):
    return x.reshape(prod(x.shape[:-1]), -1) @ torch.ones(4, 2)


@idiom
def fft_length_by_imported_log2(x):
    length = 2 ** ceil(log2(2 * x.shape[1]))
    spectrum = torch.fft.rfft(x, n=length, dim=1)
    return torch.fft.irfft(spectrum * spectrum.conj(), n=length, dim=1)[:, : x.shape[1]]


@idiom
def heads_by_imported_gcd(x):
    groups = gcd(x.shape[1], 6)
    return x.reshape(x.shape[0], groups, -1).softmax(-1).view_as(x)


@idiom
def square_grid_of_tokens(x):
    side = int(math.sqrt(x.shape[1]))
    return x.mT.reshape(x.shape[0], 4, side, side).mean(-1)


@idiom
def square_grid_by_isqrt(x):
    side = math.isqrt(x.shape[1])
    return x[:, : side * side].unflatten(1, (side, side)).sum(1)


@idiom
def probsparse_top_queries(x):
    length = x.shape[1]
    count = min(length, 2 * math.ceil(math.log(length + 1)))
    return x.amax(-1).topk(count, dim=1).values


@idiom
def alibi_by_closest_power(x):
    closest = 2 ** math.floor(math.log2(x.shape[1]))
    return x * 2 ** (-8 / closest)


@idiom
def next_power_by_bit_length(x):
    block = 2 ** (x.shape[1] - 1).bit_length()
    padded = x.new_zeros(x.shape[0], block, 4)
    padded[:, : x.shape[1]] = x
    return padded


@idiom
def pad_to_lcm(x):
    multiple = math.lcm(2, 3)
    return F.pad(x, (0, 0, 0, (multiple - x.shape[1] % multiple) % multiple))


@idiom
def rope_base_by_length(x):
    length = x.shape[1]
    base = 100.0 * max(1.0, 2 * length / 4 - 1) ** (4 / 2)
    angles = torch.arange(length)[:, None] / base ** (torch.arange(4) / 4)
    return x * angles.cos()


@idiom
def dct_basis(x):
    length = x.shape[1]
    steps = torch.arange(length, dtype=x.dtype)
    basis = torch.cos(math.pi / length * (steps[None] + 0.5) * steps[:, None]) * math.sqrt(2 / length)
    return basis @ x


@idiom
def shift_by_sequence_length(x):
    slope = (1.15 - 0.5) / (4096 - 256)
    shift = math.exp(x.shape[1] * slope + 0.5)
    return shift / (shift + x.sigmoid())


# NumPy on sizes


@idiom
def scale_by_numpy_sqrt(x):
    return x / np.sqrt(x.shape[1] * x.shape[2])


@idiom
def bits_per_dimension(x):
    return x.square().sum((1, 2)) / (np.log(2) * np.prod(x.shape[1:]))


@idiom
def pad_by_numpy_ceil(x):
    length = int(np.ceil(x.shape[1] / 4)) * 4
    return F.pad(x, (0, 0, 0, length - x.shape[1])).view(x.shape[0], -1, 16)


@idiom
def resize_by_numpy_floor(x):
    return F.interpolate(x.mT, size=int(np.floor(x.shape[1] * 1.5)))


@idiom
def crop_by_numpy_minimum(x):
    return x[:, : np.minimum(x.shape[1], 5)].sum(1)


@idiom
def halve_a_shape_array(x):
    length, width = np.array(x.shape[1:]) // 2
    return x[:, : length + 1, :width]


@idiom
def gaussian_constant(x):
    return -0.5 * x.square().sum(1) - 0.5 * x.shape[1] * np.log(2 * np.pi) + np.log(x.shape[0])


@idiom
def positions_from_numpy(x):
    table = np.sin(np.arange(x.shape[1])[:, None] / 10.0 ** np.arange(4))
    return x + torch.from_numpy(table).float()


@idiom
def split_at_numpy_cumsum(x):
    joined = torch.cat([x, x[:, ::2]], 1)
    ends = np.cumsum([x.shape[1], (x.shape[1] + 1) // 2])
    return joined[:, ends[0] : ends[1]]


# Sizes in small tensors


@idiom
def centre_crop_by_size_tensors(x):
    larger = F.pad(x, (0, 0, 2, 3))
    extra = torch.tensor([larger.shape[1] - x.shape[1]])
    return F.pad(x, [0, 0, extra // 2, extra - extra // 2]) + larger


@idiom
def normalise_boxes_by_size(x):
    height, width = x.shape[:2]
    return x / torch.tensor([width, height, width, height], dtype=x.dtype)


@idiom
def count_by_tensor_product(x):
    count = torch.prod(torch.tensor(x.shape[1:])).item()
    return x.reshape(-1, count)


@idiom
def scale_by_tensor_sqrt(x):
    return x / torch.sqrt(torch.tensor(x.shape[1], dtype=torch.float32))


@idiom
def level_starts_from_shapes(x):
    coarse = x[:, ::2]
    shapes = torch.as_tensor([(x.shape[1], 2), (coarse.shape[1], 2)])
    flat = torch.cat([x.reshape(len(x), -1, 2), coarse.reshape(len(x), -1, 2)], 1)
    fine, rest = flat.split([int(rows * columns) for rows, columns in shapes], dim=1)
    return fine.mean(1) + rest.mean(1)


@idiom
def lengths_after_a_stride(x):
    lengths = torch.full((x.shape[0],), x.shape[1])
    lengths = torch.div(lengths - 1, 2, rounding_mode="floor") + 1
    return x[:, ::2] * (torch.arange(int(lengths.max()))[None] < lengths[:, None])[..., None]


@idiom
def size_from_tensor_tolist(x):
    size = (torch.tensor(x.shape[1:]) * 2).tolist()
    return F.interpolate(x[:, None], size=size)


@idiom
def offsets_of_packed_rows(x):
    batch, length, _ = x.shape
    offsets = torch.arange(0, (batch + 1) * length, length)
    return x.flatten(0, 1)[offsets[1:] - 1]


# Caches and keys


@functools.lru_cache(maxsize=8)
def causal_mask(length):
    return torch.ones(length, length, dtype=torch.bool).tril()


@idiom
def mask_from_lru_cache(x):
    return (x @ x.mT).masked_fill(~causal_mask(x.shape[1]), -1e4).softmax(-1)


@functools.cache
def ramp(shape, device):
    return torch.arange(shape[0] * shape[1], device=device).view(shape)


@idiom
def shape_as_key_of_a_cache(x):
    return x + ramp(x.shape[1:], x.device)


@idiom
class CachedMethod(nn.Module):
    @functools.lru_cache(4)  # noqa: B019
    def distances(self, length):
        steps = torch.arange(length)
        return (steps[:, None] - steps).abs()

    def forward(self, x):
        return x @ x.mT - self.distances(x.size(1))


@idiom
class TablesByLength(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = {}

    def forward(self, x):
        length = x.shape[1]
        if length not in self.tables:
            self.tables[length] = torch.arange(length).sin()[:, None]
        return x + self.tables[length]


@idiom
class TablesByTuple(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = OrderedDict()

    def forward(self, x):
        key = (*x.shape[:2], x.dtype)
        table = self.tables.get(key)
        if table is None:
            table = self.tables[key] = torch.ones(x.shape[:2]).cumsum(1)
        return x * table[..., None]


@idiom
class TablesByText(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = {}

    def forward(self, x):
        key = f"{x.shape[1]}x{x.shape[2]}"
        return x * self.tables.setdefault(key, torch.ones(x.shape[1:]).cumsum(0))


@idiom
class LastLength(nn.Module):
    length, table = None, None

    def forward(self, x):
        if x.shape[1] != self.length:
            self.length = x.shape[1]
            self.table = torch.arange(self.length).cos()
        return x * self.table[:, None]


@idiom
def setting_by_length(x):
    return x * {4: 0.5, 9: 0.25}.get(x.shape[1], 1.0)


@idiom
def all_lengths_agree(x):
    parts = [x, x.flip(1), x * 2]
    assert len({part.shape[1] for part in parts}) == 1
    return torch.stack(parts).sum(0)


# Text and containers


@idiom
def message_with_format_spec(x):
    note = f"{x.shape[1]:>5d} tokens, {x.numel() * 4 / 2**20:.2f} MiB"
    assert x.shape[1] >= 2, note
    return x.diff(dim=1)


Extent = namedtuple("Extent", "batch length width")


@idiom
def shape_in_a_namedtuple(x):
    extent = Extent(*x.shape)
    return x.reshape(extent._replace(length=extent.length * 2, width=2))


@dataclass(frozen=True)
class Window:
    length: int
    stride: int = 2

    @property
    def count(self):
        return -(-self.length // self.stride)


@idiom
def size_in_a_dataclass(x):
    window = Window(x.shape[1])
    return x[:, :: window.stride] + torch.arange(window.count)[:, None]


@idiom
def product_by_reduce(x):
    return x.view(functools.reduce(operator.mul, x.shape[:-1], 1), 2, 2).sum(-1)


@idiom
def bucket_by_bisect(x):
    buckets = [2, 4, 8]
    length = buckets[bisect.bisect_left(buckets, x.shape[1])]
    return F.pad(x, (0, 0, 0, length - x.shape[1]))


@idiom
def longest_of_several(x):
    parts = sorted([x[:, 1:], x, x[:, ::2]], key=lambda part: part.shape[1])
    longest = parts[-1].shape[1]
    return sum(F.pad(part, (0, 0, 0, longest - part.shape[1])) for part in parts)


# Slicing and padding


@idiom
def sliding_window_of_keys(x):
    start = max(0, x.shape[1] - 5)
    return x[:, start:] * torch.arange(start, x.shape[1])[:, None]


@idiom
def relative_shift(x):
    scores = x @ x.mT
    batch, rows, columns = scores.shape
    return F.pad(scores, (1, 0)).view(batch, columns + 1, rows)[:, 1:].view_as(scores)


@idiom
def reflect_to_a_multiple(x):
    return F.pad(x.mT, (0, (4 - x.shape[1] % 4) % 4), mode="reflect")


@idiom
def tile_up_to_a_length(x):
    return x.repeat(1, math.ceil(7 / x.shape[1]), 1)[:, :7]


@idiom
def align_by_bit_mask(x):
    aligned = (x.shape[1] + 7) & ~7
    return F.pad(x, (0, 0, 0, aligned - x.shape[1]))[:, : aligned >> 1]


@idiom
def resize_the_short_side(x):
    scale = 6 / min(x.shape[:2])
    size = [round(side * scale) for side in x.shape[:2]]
    return F.interpolate(x.permute(2, 0, 1)[None], size=size)


@idiom
def expert_capacity(x):
    tokens = x.flatten(0, 1)
    capacity = max(1, math.ceil(len(tokens) / 4 * 1.25))
    return tokens.topk(min(capacity, len(tokens)), dim=0).values


# Loops and branches


@idiom
def pyramid_of_fixed_depth(x):
    levels = [x.mT]
    for _ in range(2):
        levels.append(F.avg_pool1d(levels[-1], 2, ceil_mode=True))
    ends = list(itertools.accumulate(level.shape[-1] for level in levels))
    return torch.cat(levels, -1)[..., ends[0] : ends[-1]]


@idiom
def running_average(x):
    state, states = torch.zeros_like(x[:, 0]), []
    for step in range(x.shape[1]):
        state = 0.9 * state + x[:, step]
        states.append(state)
    return torch.stack(states, 1)


@idiom
def odd_kernel_for_a_length(x):
    kernel = min(5, x.shape[1])
    kernel -= 1 - kernel % 2
    return F.avg_pool1d(x.mT, kernel, 1, kernel // 2)


@idiom
def length_in_a_range(x):
    if x.shape[1] in range(2, 7) and not x.shape[1] & 1:
        return x.unflatten(1, (2, -1)).mean(1)
    return x


@idiom
def positions_for_each_row(x):
    positions = torch.tensor([list(range(x.shape[1]))] * x.shape[0])
    return x + positions[..., None]


# Python needs a size as a plain number: for text, in a set, and as the length of a list.
UNDECIDED = {TablesByText, all_lengths_agree, positions_for_each_row}


@pytest.mark.parametrize("idiom", IDIOMS, ids=lambda idiom: idiom.__name__)
def test_check_and_run_agree_with_eager(idiom):
    report = mt.check(*target(idiom))
    assert report.verdict == ("undecided" if idiom in UNDECIDED else "ok"), str(report)
    for b, n in [*GRID, (2, 17)]:
        expected = eager(idiom, b, n)
        assert report.holds(b=b, n=n) is (expected is not None), (b, n, str(report))
        if expected is not None:
            ours = report.program.run(data(idiom, b, n))
            np.testing.assert_allclose(ours, expected, 1e-4, 1e-4, strict=True, err_msg=f"{b=}, {n=}")
