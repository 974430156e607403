"""The advice for a model that walks over the values of an input."""

import pytest
import torch

import metatensor as mt
from metatensor.torch import function


@function
def per_image(patches, ids, grids):
    parts = []
    for height, width in grids.tolist():
        parts += [patches[:width].sum() for _ in range(height)]
    return torch.stack(parts), torch.zeros(9, 2)[ids]


def test_the_input_that_needs_an_example_is_named_and_the_example_settles_it():
    patches, ids = mt.spec("float32[n, 4]"), mt.spec("int64[t]")
    report = mt.check(per_image, patches, ids, mt.spec("int64[2, 2]"))
    assert report.verdict == "undecided" and "reads the values of grids as numbers" in str(report)
    assert mt.check(per_image, patches, ids, mt.spec("int64[2, 2]", example=torch.tensor([[1, 2], [3, 4]]))).ok


def test_a_count_that_follows_from_an_example_is_no_guess():
    @function
    def per_frame(patches, frames):
        return [patches[:length].sum() for length in torch.repeat_interleave(frames + 1, frames).tolist()]

    report = mt.check(per_frame, mt.spec("float32[n]"), mt.spec("int64[2]", example=torch.tensor([1, 2])))
    assert report.ok and len(report.outputs) == 3, str(report)


def positions(grids):
    return torch.cat([torch.arange(height * width) for height, width in grids.tolist()])[:, None]


@pytest.mark.parametrize(
    "model",
    [
        lambda x, grids: x.split(grids.prod(-1).tolist()),
        lambda x, grids: (x * positions(grids)).view(-1, 16),
        lambda x, grids: (x * positions(grids)).view(len(x), 4),
        lambda x, grids: x[grids.tolist()[0][0]],
    ],
)
def test_sizes_must_fit_the_values_of_an_example(model):
    grids = torch.tensor([[2, 4]])
    report = mt.check(function(model), mt.spec("float32[n, 4]"), mt.spec("int64[1, 2]", example=grids))
    for rows in 1, 2, 3, 4, 8, 9:
        try:
            works = model(torch.ones(rows, 4), grids) is not None
        except (RuntimeError, IndexError):
            works = False
        assert (report.verdict, report.holds(n=rows)) == ("ok", works)
