"""What users bring: files and hub models as targets, the options that say how to trace them, and plans."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .plans.results import Option, Plan
    from .plans.search import plan

__all__ = ["Option", "Plan", "plan"]


def __getattr__(name: str) -> object:
    """Import the plans on first use, since every command imports this package."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .plans import results, search

    return getattr(search if name == "plan" else results, name)
