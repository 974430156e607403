"""Amounts of memory as people type and read them."""

from __future__ import annotations

import math
import re
from decimal import Decimal

from ...symbolic import SpecError

_AMOUNT = re.compile(
    r"\s*((?:[0-9]+(?:_[0-9]+)*\.?[0-9]*|\.[0-9]+)(?:e\+?[0-9]{1,2})?)\s*(?:([kmgtp])(i?b?)|b|bytes?)?\s*",
    re.IGNORECASE,
)


def parse_budget(budget: str | float) -> int:
    """`GB` is 10**9 bytes. `GiB` is 2**30, and so is a bare `g`, as for Docker and Java."""
    if isinstance(budget, str) and (match := _AMOUNT.fullmatch(budget)):
        base = 1000 if (match[3] or "").lower() == "b" else 1024
        amount = int(Decimal(match[1]) * base ** ("kmgtp".index(match[2].lower()) + 1 if match[2] else 0))
    elif isinstance(budget, int | float) and not isinstance(budget, bool) and math.isfinite(budget):
        amount = int(budget)
    else:
        raise SpecError(f"cannot read the budget {budget!r}; write it like 24GiB, 24GB, 24g or 1.5e10")
    if amount <= 0:
        raise SpecError(f"a budget must be one byte at least, not {budget!r}")
    return amount


def show_bytes(count: float) -> str:
    """Such as `1.52 GiB`."""
    power = min(max(int(count).bit_length() - 1, 0) // 10, 6)
    return f"{count / 1024**power:.2f} {'KMGTPE'[power - 1]}iB" if power else f"{int(count)} B"
