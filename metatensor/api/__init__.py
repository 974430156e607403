"""The public functions and their results. This is where the layers below are put together."""

from __future__ import annotations

from ..core.registry import set_built_in_loader
from ..symbolic import Term
from .frontends import apply_numpy_ufunc


def _load_built_in_rules() -> None:
    from .. import rules  # noqa: F401


# Both are loaded on first use, so that importing the package stays quick.
set_built_in_loader(_load_built_in_rules)
Term.ufunc_handler = apply_numpy_ufunc
