"""einx's functions on free sizes, against einx itself."""

import numpy as np
import pytest
import torch

import metatensor as mt
from metatensor.torch import function

einx = pytest.importorskip("einx")
pytestmark = pytest.mark.filterwarnings("ignore:einx.rearrange is deprecated")

CALLS = [
    lambda x: einx.where("b n, b n d, -> b n d", x[..., 0] > 0, x, 0.0),
    lambda x: einx.subtract("i, j -> j i", x[0, :, 0], x[:, 0, 0]),
    lambda x: einx.multiply("... d, ...", x, x.sum(-1)),
    lambda x: einx.less("n, b 1 -> b 1 n", x[0, :, 0], x[:, :1, 0]),
    lambda x: einx.add("b n d, n", x, x[0, 0]),
    lambda x: einx.maximum("b n d, n b -> d n b", x, x[..., 0]),
    lambda x: einx.add("b (m k) d, k -> b m (k d)", x, x[0, 0, :2]),
    lambda x: einx.rearrange("b n (h d) -> (b h) n d", x, h=2),
    lambda x: einx.rearrange("b (m 1 k) d -> m b 1 (k d) 3", x, k=2),
    lambda x: einx.rearrange("b ... -> (...) r b", x, r=x.shape[1]),
    lambda x: einx.rearrange("b n d -> n b d", x).view(-1),
    lambda x: einx.mean("b [n] d", x),
    lambda x: einx.sum("b (m [k]) d", x > 0, k=2),
    lambda x: einx.max("b n d -> d b", x),
    lambda x: einx.min("[...] d", x),
    lambda x: einx.softmax("b [n] d", x),
    lambda x: einx.dot("b i d, b j d -> b i j", x, x),
    lambda x: einx.dot("b n [d], [d] (h e) -> b h n e", x, x[0], h=2),
]


@pytest.mark.parametrize("call", CALLS)
def test_values_and_refusals_are_those_of_einx(call):
    report = mt.check(function(call), mt.spec("float32[b, n, 4]"))
    assert report.verdict == "ok", str(report)
    for b, n in (1, 1), (1, 4), (3, 3), (2, 4), (2, 5):
        x = torch.linspace(-1, 1, b * n * 4).sin().view(b, n, 4)
        try:
            expected = call(x).numpy()
        except Exception:
            assert report.holds(b=b, n=n) is False
        else:
            np.testing.assert_allclose(report.program.run(x.numpy()), expected, atol=1e-6, strict=True)


@pytest.mark.parametrize("description", ["b n d, b n e, n -> b", "b (n, b n, d -> b"])
def test_a_description_that_einx_refuses_is_not_ok(description):
    def call(x):
        return einx.dot(description, x, x[..., :2], x[0, :, 0])

    with pytest.raises(Exception, match=r"(?i)expression|operation"):
        call(torch.ones(2, 3, 4))
    assert not mt.check(function(call), mt.spec("float32[b, n, 4]")).ok
