"""Operators whose results' shapes are followed, but not their values. A model with one is checked, and cannot run."""

from __future__ import annotations

from typing import Any

from ...core.checks import require
from ...core.dtypes import DType, float32
from ...core.operands import axes
from ...tensor.adapter import tensor_from
from ...tracing.dispatch import current
from ..dtypes import dtype_of
from .registry import Ints, Numbers, Tensor, op


def _without_values(name: str, operands: list[Tensor], shape: Numbers, dtype: DType) -> Tensor:
    recorder = current()
    recorder.memory.lacks_values = f"{name}: its values are not computed {recorder.place().with_preposition()}"
    return tensor_from("_opaque", operands, list(shape), dtype)


@op("DequantizePacked")
def dequantize_packed(x: Tensor, *, shape: Ints, format: str, output_dtype: int = 1) -> Tensor:
    axes(x._layout, 1, "the packed bytes")
    return _without_values("DequantizePacked", [x], shape, dtype_of(output_dtype))


@op("TfIdfVectorizer")
def tf_idf_vectorizer(x: Tensor, *, ngram_indexes: Ints, **_: Any) -> Tensor:
    require(x.ndim in (1, 2), "the input must be 1-D or 2-D, but has shape {}", list(x.shape))
    return _without_values("TfIdfVectorizer", [x], [*x.shape[:-1], max(ngram_indexes) + 1], float32)


@op("MaxRoiPool")
def max_roi_pool(x: Tensor, rois: Tensor, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Tensor:
    channels, (count, numbers) = axes(x._layout, 4, "the input")[1], axes(rois._layout, 2, "the regions")
    require(numbers == 5, "a region has 5 numbers, not {}", numbers)
    return _without_values("MaxRoiPool", [x, rois], [count, channels, *pooled_shape], x.dtype)
