"""Products with quantised weights are timed as the kernels that read them packed."""

import pytest
from torch import nn

import metatensor as mt
from metatensor.hardware.cards import find_card
from metatensor.torch import fake_mode
from metatensor.workloads.quantization import config_named, quantize

WIDTH = 16384


def seconds(method, rows, card="h100", training=False):
    with mt.gpu(card):
        with fake_mode():
            model = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False)).half().cuda().train(training)
        if method:
            quantize(model, config_named(method, model))
        return mt.estimate_memory(model, mt.spec(f"float16[{rows}, {WIDTH}]@cuda")).at().seconds


@pytest.mark.parametrize(("method", "bits"), [("awq", 4), ("gptq", 4), ("w4a16", 4), ("nf4", 4), ("fp8", 8)])
def test_one_row_takes_as_long_as_reading_the_packed_weight(method, bits):
    reading = WIDTH * WIDTH * bits / 8 / find_card("l4").bandwidth
    assert reading < seconds(method, 1, "l4") < 1.6 * reading


def test_many_rows_are_faster_only_with_a_narrow_input():
    dense = seconds(None, 8192)
    assert seconds("awq", 8192) == pytest.approx(dense, rel=0.01)
    assert seconds("fp8", 8192) == pytest.approx(dense / 2, rel=0.02)
    assert seconds("w8a8", 8192) == pytest.approx(dense / 2, rel=0.02)
    # An A100 has no FP8 products, and bitsandbytes dequantises for so many rows.
    assert seconds("fp8-channel", 8192, "a100-80gb") == pytest.approx(seconds(None, 8192, "a100-80gb"), rel=0.01)
    assert seconds("nf4", 8192) > 1.02 * dense


def test_training_dequantises():
    assert seconds("awq", 1, training=True) > 2 * seconds(None, 1)
