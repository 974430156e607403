"""Checks of values, which return nothing."""

from __future__ import annotations

import numpy as np

from .linalg import require_success
from .registry import Array, kernel, require_values, widened


@kernel("_assert_async", "_assert_async.msg")
def assertion(out: None, truth: Array, message: str = "an assertion does not hold") -> None:
    require_values(np.not_equal(widened(truth), 0), message)


@kernel("_linalg_check_errors")
def check_status(out: None, status: Array, function: str, is_matrix: bool = False) -> None:
    require_success(status, function)
