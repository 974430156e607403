"""Amounts of memory as people type them."""

import pytest

import metatensor as mt
from metatensor.analysis.memory.budgets import parse_budget


@pytest.mark.parametrize(
    ("text", "amount"),
    [("24GB", 24 * 10**9), ("24 GiB", 24 << 30), ("24g", 24 << 30), ("1.5e10", 15 * 10**9), (" 0.5 mib", 1 << 19)],
)
def test_budgets_parse(text, amount):
    assert parse_budget(text) == amount


@pytest.mark.parametrize("text", ["", "lots", "-1GB", "0", "24 GB extra", "1,5GB", "nan", "1e999", True])
def test_other_budgets_are_refused(text):
    with pytest.raises(mt.SpecError, match="budget"):
        parse_budget(text)
