"""`nn.TransformerEncoder` gives eager's values at padded positions too."""

import pytest
import torch
from torch import nn

import metatensor as mt

pytestmark = pytest.mark.filterwarnings("ignore")
MASKS = [[[0, 0, 1, 1], [0, 0, 0, 1]], [[1, 0, 0, 0], [0, 0, 1, 1]], [[0, 0, 0, 0], [0, 0, 0, 0]]]


@pytest.mark.parametrize(
    "options", [{}, {"norm": nn.LayerNorm(8)}, {"mask_check": False}, {"enable_nested_tensor": False}], ids=str
)
@pytest.mark.parametrize("grad", [False, True])
def test_padded_positions_have_eagers_values(options, grad):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2, **options).eval()
    if model.norm is not None:
        nn.init.normal_(model.norm.bias)
    x = torch.randn(2, 4, 8)
    with torch.set_grad_enabled(grad):
        report = mt.check(model, mt.spec("float32[b, n, 8]"), src_key_padding_mask=mt.spec("bool[b, n]"))
        assert report.verdict == "ok" and "b" in report.independent
        for mask in torch.tensor(MASKS).bool():
            ours = torch.from_numpy(report.program.run(x, mask))
            torch.testing.assert_close(ours, model(x, src_key_padding_mask=mask))
