"""einx's elementwise functions on free sizes, against einx itself."""

import numpy as np
import pytest
import torch

import metatensor as mt
from metatensor.torch import function

einx = pytest.importorskip("einx")

CALLS = [
    lambda x: einx.where("b n, b n d, -> b n d", x[..., 0] > 0, x, 0.0),
    lambda x: einx.subtract("i, j -> j i", x[0, :, 0], x[:, 0, 0]),
    lambda x: einx.multiply("... d, ...", x, x.sum(-1)),
    lambda x: einx.less("n, b 1 -> b 1 n", x[0, :, 0], x[:, :1, 0]),
    lambda x: einx.add("b n d, n", x, x[0, 0]),
    lambda x: einx.maximum("b n d, n b -> d n b", x, x[..., 0]),
]


@pytest.mark.parametrize("call", CALLS)
def test_values_and_refusals_are_those_of_einx(call):
    report = mt.check(function(call), mt.spec("float32[b, n, 4]"))
    assert report.verdict == "ok", str(report)
    for b, n in (1, 1), (1, 4), (3, 3), (2, 5):
        x = torch.linspace(-1, 1, b * n * 4).sin().view(b, n, 4)
        try:
            expected = call(x).numpy()
        except Exception:
            assert report.holds(b=b, n=n) is False
        else:
            np.testing.assert_array_equal(report.program.run(x.numpy()), expected, strict=True)
