"""Constraints as a report shows them."""

import torch
import torch.nn.functional as F

import metatensor as mt
from metatensor.torch import function

IMAGES = mt.spec("float32[b, 3, h, w]")


def test_padding_to_a_window_needs_nothing():
    def windows(x):
        x = x[::2, ::2]
        x = F.pad(x, (0, (7 - x.shape[1] % 7) % 7, 0, -x.shape[0] % 7))
        return x.view(x.shape[0] // 7, 7, x.shape[1] // 7, 7)

    report = mt.check(function(windows), mt.spec("float32[h, w]"))
    assert report.ok and not report.requirements


def test_a_constraint_stands_where_it_fails_at_usual_sizes():
    def unet(x):
        half = F.max_pool2d(x, 2)
        half = torch.cat([F.interpolate(F.max_pool2d(half, 2), scale_factor=2), half], 1)
        return torch.cat([F.interpolate(half, scale_factor=2), x], 1)

    height, _ = mt.check(function(unet), IMAGES).requirements
    assert height.text == "h % 4 == 0" and "torch.cat" in height.place.source
    assert (height.counterexample["h"], height.counterexample["w"]) == (225, 224)
    assert [sizes["h"] for sizes in height.nearest] == [224, 228]


def test_crops_that_pass_through_a_tensor_keep_their_formulas():
    def crop_to_even(x):
        margin = torch.tensor(x.shape[2:]) % 2
        return F.pixel_unshuffle(F.pad(x, (-margin).flip(0).repeat_interleave(2).tolist()), 2)

    report = mt.check(function(crop_to_even), IMAGES)
    assert report.ok and sorted(needed.text for needed in report.requirements) == ["h % 2 == 0", "w % 2 == 0"]


def test_corner_cases_of_size_one_come_last_and_short():
    def normalise(x):
        return F.batch_norm(x.mean((2, 3)), None, None, training=True), x.unflatten(2, (-1, 4))

    text = str(mt.check(function(normalise), IMAGES))
    usual, _, corner = text.partition("needs b ")
    assert "needs h % 4 == 0" in usual and len(corner.split("\n\n")[0].splitlines()) == 3


def test_a_long_constraint_is_given_as_sizes_that_work():
    def tokens(x):
        assert x.shape[2] % 31 in (0, 3, 5, 8, 11, 14, 17, 21, 25, 28)
        return x

    report = mt.check(function(tokens), IMAGES)
    (needed,) = report.requirements
    assert "needs sizes such as h = 225, 228, 231, 234, 238, ...;" in str(report)
    assert needed.text.startswith("h % 31 == ") and needed.text not in str(report)


def test_rows_are_mentioned_only_if_they_mix_over_the_batch():
    apart, mixed = (mt.check(function(lambda x, axis=axis: x.softmax(axis)), IMAGES) for axis in (2, 0))
    assert "rows" not in str(apart) and "rows mix over b:" in str(mixed)
    assert "rows mix over h" in apart.text(verbose=True)
