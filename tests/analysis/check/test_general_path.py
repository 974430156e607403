"""The outputs that a report shows are the model's, wherever the condition beside them holds."""

import pytest
import torch
from torch import nn

import metatensor as mt
from metatensor.report.data import check_data
from metatensor.torch import function


class Frames(nn.Module):
    def __init__(self, pools):
        super().__init__()
        self.front, self.back, self.pools = nn.Conv1d(1, 8, 400, 320), nn.ReLU(), pools

    def forward(self, audio):
        frames = self.front(audio[:, None]).transpose(1, 2)
        frames = self.back(frames.cumsum(1) if frames.shape[1] > 1 else frames + 1)
        return frames.mean(1) if self.pools else frames


def test_the_shortest_input_does_not_give_the_shape():
    report = mt.check(Frames(pools=False), mt.spec("float32[2, n]"))
    assert report.outputs_where is None
    for length in 400, 719, 720, 16000:
        assert eval(str(report.outputs.shape[1]), {"n": length}) == Frames(False)(torch.zeros(2, length)).shape[1]


def test_the_summary_is_of_the_general_path_and_says_for_which_sizes():
    report = mt.check(Frames(pools=True), mt.spec("float32[2, n]"))
    assert "float32[2, 1, 8]" not in report.summary()
    assert report.summary().endswith("where n >= 720")


@pytest.mark.parametrize(
    ("model", "where"),
    [
        (lambda x: x.sum() if x.shape[0] > 8 else x, "n <= 8"),
        (lambda x: x.double() if x.shape[0] > 8 else x, "n <= 8"),
        (lambda x: x.cos() if x.shape[0] > 8 else x, None),
        (lambda x: x.repeat(2) if x.sum() > 1 else x, "values take the traced side at"),
    ],
)
def test_outputs_that_differ_between_paths_have_their_condition(model, where):
    report = mt.check(function(model), mt.spec("float32[n]"))
    assert check_data(report)["outputs_where"] == report.outputs_where
    if where is None:
        assert report.outputs_where is None
    else:
        assert f"\n  where {where}" in str(report)
        assert f"where {where}".replace("<", "&lt;") in report._repr_html_()
