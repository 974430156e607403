"""Loops over a count that values decide, and rounds that read values. Eager is the oracle, at counts past each trap."""

import pytest
import torch

import metatensor as mt
from metatensor.symbolic import substitute, symbols_of
from metatensor.torch import function

SPEC = mt.spec("float32[n, 4]")
TABLE = torch.zeros(9, 4)
COUNTS = (0, 1, 2, 3, 4, 5, 10, 70)


def kept_rows(x):
    return x[x[:, 0] > 0]


def stacked(x, parts):
    return torch.stack(parts) if len(parts) > 0 else x.new_zeros(0, 4)


def crops_each_row(x):
    def cropped(row):
        start, canvas = max(row[1].long(), 0), torch.zeros(4)
        canvas[start:] = row[start:]
        return canvas

    return stacked(x, [cropped(row) for row in kept_rows(x)])


def writes_each_row(x):
    rows = kept_rows(x)[:100]
    result = torch.zeros(len(rows), 4)
    for index in range(len(rows)):
        width = int(rows[index].argmax()) + 1
        result[index] = rows[index, :width].sum()
    return result


def reads_in_a_loop_over_a_size(x):
    return torch.stack([row[row > 0].sum() + row for row in x])


@pytest.mark.parametrize("model", [crops_each_row, writes_each_row, reads_in_a_loop_over_a_size])
def test_the_outputs_hold_for_every_count(model):
    report = mt.check(function(model), SPEC)
    assert report.ok and report.outputs_where is None, str(report)
    rows, columns = report.outputs.shape
    for count in COUNTS:
        x = torch.cat([torch.ones(count, 4), -torch.ones(2, 4)])
        sizes = {symbol.name: count for symbol in symbols_of(rows)} | {"n": len(x)}
        assert model(x).shape == (substitute(rows, sizes), columns)


def runs_off_a_table(x):
    return stacked(x, [row + TABLE[index] for index, row in enumerate(kept_rows(x))])


def looks_up_after_the_loop(x):
    result = stacked(x, [row * 2 for row in kept_rows(x)])
    return result + TABLE.clone()[torch.arange(len(result))]


def fails_at_two_rounds(x):
    result = stacked(x, [row * 2 for row in kept_rows(x)])
    return result.view(-1, 3) if len(result) == 2 else result


def counts_large_rows(x):
    large = 0
    for row in kept_rows(x):
        if row.sum() > 0:
            large += 1
    return TABLE[large]


def adds_up_what_it_reads(x):
    position = 0
    for row in kept_rows(x):
        position += int(row[0] > 0)
    return torch.zeros(20).narrow(0, position, 1)


def needs_a_full_selection(x):
    return stacked(x, [row[:3][row[1:] < 0] @ row[:3] + row for row in kept_rows(x)])


def tells_the_index_from_a_number(x):
    return stacked(x, [row.view(3) if (index > 6) is True else row for index, row in enumerate(kept_rows(x))])


@pytest.mark.parametrize(
    "model",
    [
        *(runs_off_a_table, looks_up_after_the_loop, fails_at_two_rounds, counts_large_rows),
        *(adds_up_what_it_reads, needs_a_full_selection, tells_the_index_from_a_number),
    ],
)
def test_a_loop_that_fails_at_some_count_is_not_ok(model):
    with pytest.raises((RuntimeError, IndexError)):
        for count in COUNTS:
            model(torch.ones(count, 4))
    report = mt.check(function(model), SPEC)
    assert not report.ok, str(report)


def joined(rows):
    return torch.cat(rows)


def test_a_list_of_all_rounds_may_be_returned():
    def model(x):
        rows = list(x * 2)
        return joined(rows), rows

    report = mt.check(function(model), SPEC)
    assert report.ok and report.outputs_where == "n >= 4", str(report)
    assert str(report.outputs[0].shape[0]) == "4*n" and list(report.outputs[1]) == ["0", "1 to n - 2", "n - 1"]
    assert len(report.program.run(torch.ones(7, 4).numpy())[1]) == 7
