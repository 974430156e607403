"""NumPy's dtypes as ours."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from ..core.dtypes import DType, as_dtype
from ..runtime import errors
from ..symbolic import SpecError

DTypeLike: TypeAlias = npt.DTypeLike | None


def from_numpy_dtype(dtype: DTypeLike) -> DType:
    """The dtype that NumPy reads from `dtype`, so None and `float` mean float64."""
    try:
        return as_dtype(np.dtype(dtype).name)
    except SpecError:
        raise errors.UnsupportedOpError(f"only numbers and bools are modelled, not {np.dtype(dtype)}") from None
