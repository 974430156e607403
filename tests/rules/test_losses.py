"""Refusals of the losses that PyTorch's samples do not have."""

import pytest
import torch
import torch.nn.functional as F

import metatensor as mt
from metatensor.torch import function


def test_the_lengths_of_a_ctc_loss_must_be_integers():
    def loss(scores, lengths):
        return F.ctc_loss(scores, torch.ones(3, 2).long(), lengths, lengths)

    loss(torch.zeros(4, 3, 5), torch.ones(3).int())
    with pytest.raises(RuntimeError):
        loss(torch.zeros(4, 3, 5), torch.ones(3))
    scores = mt.spec("float32[t, 3, 5]")
    verdicts = [mt.check(function(loss), scores, mt.spec(f"{dtype}[3]")).verdict for dtype in ("int32", "float32")]
    assert verdicts == ["ok", "fault"]
