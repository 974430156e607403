"""The public functions and their results. This is where the layers below are put together."""

from __future__ import annotations

from typing import Any

from ..core.registry import set_built_in_loader
from ..symbolic import Term


def _load_built_in_rules() -> None:
    from .. import rules  # noqa: F401


def _apply_numpy_ufunc(ufunc: Any, method: str, *inputs: object, **options: object) -> object:
    """Apply a NumPy ufunc to symbolic sizes, which may meet NumPy in any front end's code."""
    from ..numpy.sizes import apply_to_sizes

    return apply_to_sizes(ufunc, method, *inputs, **options)


# Both are loaded on first use, so that importing the package stays quick.
set_built_in_loader(_load_built_in_rules)
Term.ufunc_handler = _apply_numpy_ufunc
