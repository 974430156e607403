"""PyTorch's samples are too small to show rounding that piles up, or to reach the executor's blocks."""

import pytest
import torch

from metatensor.executors import blocks, chains
from metatensor.executors.numpy import accumulation, convolution, depthwise, normalization, pooling, threads

from . import large, modules, suites
from .test_slice import INFOS, unlisted_misses

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", large.CASES)
def test_a_million_elements_add_up_as_in_float64(name):
    assert large.is_accurate(found := large.errors(name, 1_000_000)), found


@pytest.mark.parametrize("name", ["var", "batch_norm", "dot", "embedding"])
def test_so_do_ten_million(name):
    assert large.is_accurate(found := large.errors(name, 10_000_000)), found


@pytest.mark.parametrize("name", ["mean", "cumsum", "softmax", "batch_norm", "index_put", "avg_pool"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_halves_are_as_accurate_as_in_eager(name, dtype):
    assert large.is_accurate(found := large.errors(name, 200_000, dtype), dtype), found


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Every length at which a kernel starts to work in pieces is a few elements."""
    for module in threads, chains, blocks, normalization:
        monkeypatch.setattr(module, "BLOCK_ELEMENTS", 7)
    for cut in threads.row_blocks, threads.pieces:
        monkeypatch.setattr(cut, "__defaults__", (7,))
    monkeypatch.setattr(threads, "_thread_count", lambda: 2)
    for module, name in [
        (pooling, "_PIECE_ELEMENTS"),
        (depthwise, "_PIECE_ELEMENTS"),
        (depthwise, "_LARGE_PLANE"),
        (convolution, "_MOST_BAND_ELEMENTS"),
        (normalization, "LONGEST_PRODUCT"),
        *[(accumulation, name) for name in ("_FEW_TERMS", "_FOLD", "LONGEST_PRODUCT", "_PRODUCT_PIECE")],
    ]:
        monkeypatch.setattr(module, name, 2)


@pytest.mark.parametrize("name", INFOS)
def test_samples_agree_with_eager_in_tiny_blocks(tiny_blocks, name):
    comparisons = list(suites.comparisons("values", INFOS[name], [torch.float32], limit=3))
    assert not unlisted_misses(name, "values", comparisons)


@pytest.mark.parametrize("info", modules.module_infos(), ids=lambda info: info.name)
def test_modules_agree_with_eager_in_tiny_blocks(tiny_blocks, info):
    assert not unlisted_misses(info.name, "modules", modules.comparisons(info, limit=1))
