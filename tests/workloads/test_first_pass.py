"""The short audit of a plan's variants finds what the whole one does."""

import pytest
import torch

from metatensor.workloads.request import Request


class Counted(torch.nn.Linear):
    """Under autocast it tells a symbol from a number, in a way that only an audit sees."""

    def forward(self, x):
        CALLS.append(None)
        if torch.is_autocast_enabled("cpu") and x.shape[0].__class__.__name__ == "int":
            x = x.repeat(64, 1)
        return super().forward(x)


CALLS = []


def estimate(is_variant, **options):
    CALLS.clear()
    request = Request(Counted(8, 8), ["float32[batch, 8]"], train=True, **options)
    return request.estimate_memory(is_variant=is_variant).at(batch=100).peak, len(CALLS)


@pytest.mark.parametrize(("accumulation", "spared"), [(None, 1), (1, 1), (5, 3)])
def test_only_the_first_pass_is_traced_again(accumulation, spared):
    peak, calls = estimate(False, accumulation=accumulation)
    assert estimate(True, accumulation=accumulation) == (peak, calls - spared)


def test_code_that_only_a_variant_reaches_is_audited():
    peak, _ = estimate(True, autocast="bfloat16")
    assert peak == estimate(False, autocast="bfloat16")[0] > 64 * 100 * 8 * 2
