"""A count that the model insists on needs room in the tensor that is counted."""

import pytest
import torch

import metatensor as mt
from metatensor.torch import function

IMAGE = 7


def checked_as_a_tensor(ids, features):
    torch._check_tensor_all((ids == IMAGE).sum() * 4 == features.numel())
    return ids + 1


def checked_as_a_number(ids, features):
    if (count := (ids == IMAGE).sum().item()) != features.shape[0]:
        raise ValueError(f"{count} tokens for {features.shape[0]} features")
    return ids + 1


def checked_as_a_minimum(ids, features):
    if (ids == IMAGE).sum() < features.shape[0]:
        raise ValueError("too few tokens")
    return ids + 1


@pytest.mark.parametrize("model", [checked_as_a_tensor, checked_as_a_number, checked_as_a_minimum])
def test_too_few_tokens_for_an_image_are_a_constraint(model):
    features = torch.zeros(16, 4)
    model(torch.full((16,), IMAGE), features)
    with pytest.raises((ValueError, RuntimeError)):
        model(torch.full((15,), IMAGE), features)
    report = mt.check(function(model), mt.spec("int64[seq]"), mt.spec("float32[16, 4]"))
    (needed,) = report.requirements
    assert (report.verdict, needed.text, needed.nearest) == ("ok", "seq >= 16", [{"seq": 16}])
    assert report.holds(seq=15) is False
    assert mt.check(function(model), mt.spec("int64[15]"), mt.spec("float32[16, 4]")).verdict == "fault"


def test_a_count_that_only_picks_a_side_needs_no_room():
    def model(ids):
        return ids + 1 if (ids == IMAGE).sum() == 16 else ids

    report = mt.check(function(model), mt.spec("int64[seq]"))
    assert (report.verdict, report.requirements) == ("ok", [])


def test_a_masked_write_needs_room_for_its_rows():
    def model(ids, features):
        embedded = features.new_zeros(ids.shape[0], 4)
        embedded[ids == IMAGE] = features
        return embedded

    report = mt.check(function(model), mt.spec("int64[seq]"), mt.spec("float32[16, 4]"))
    assert [needed.text for needed in report.requirements] == ["seq >= 16"]
    assert mt.check(function(model), mt.spec("int64[15]"), mt.spec("float32[16, 4]")).verdict == "fault"
