"""Amounts of memory as people type and read them, and what common cards have."""

from __future__ import annotations

import math
import re
from decimal import Decimal

from ..symbolic import SpecError

_AMOUNT = re.compile(
    r"\s*((?:[0-9]+(?:_[0-9]+)*\.?[0-9]*|\.[0-9]+)(?:e\+?[0-9]{1,2})?)\s*(?:([kmgtp])(i?b?)|b|bytes?)?\s*",
    re.IGNORECASE,
)
# The totals that nvidia-smi shows, in MiB.
GPUS = {
    "t4": 15360,
    "v100-16gb": 16384,
    "v100-32gb": 32768,
    "a10": 23028,
    "a10g": 23028,
    "l4": 23034,
    "l40s": 46068,
    "a100-40gb": 40960,
    "a100-80gb": 81920,
    "h100": 81559,
    "h200": 143771,
    "b200": 183359,
    "a6000": 49140,
    "rtx3060": 12288,
    "rtx3090": 24576,
    "rtx4080": 16376,
    "rtx4090": 24564,
    "rtx5090": 32607,
}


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


def gpu_bytes(name: str) -> int:
    plain = re.sub(r"[\s_-]|nvidia|geforce", "", name.lower())
    matches = [
        each for each in GPUS if plain in (each.replace("-", ""), each.partition("-")[0], each.removeprefix("rtx"))
    ]
    if len(matches) != 1:
        raise SpecError(f"{name!r} names no single card; choose from: {', '.join(matches or GPUS)}")
    return GPUS[matches[0]] << 20


def show_bytes(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 6)
    return f"{count / 1024**power:.2f} {'KMGTPE'[power - 1]}iB" if power else f"{int(count)} B"
