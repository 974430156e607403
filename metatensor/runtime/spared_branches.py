"""Branches that a trace has spared, since one formula stands for both sides, as `min(n, 4)` does for `n <= 4`.

Later code that needs to know the side takes the branch after all.
"""

from __future__ import annotations

from collections.abc import Collection

from ..symbolic import Cond, scope


def spare_branch(condition: object) -> None:
    """Note that the running trace has taken neither side of a condition."""
    decider = scope.current()
    if isinstance(condition, Cond) and decider.records:
        decider.memo.setdefault(spare_branch, {})[condition] = None


def spared_branches(decider: scope.Decider) -> Collection[Cond]:
    """The conditions that `spare_branch` has noted, in order."""
    spared: Collection[Cond] = decider.memo.get(spare_branch, ())
    return spared
