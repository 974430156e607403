"""Paths whose sides come together again are joined, and those that only seem to are not. Eager is the oracle."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metatensor as mt
from metatensor.symbolic import substitute
from metatensor.torch import function

STAGES = 4
ODD_STAGES = []


def pad_if_odd(x):
    if x.shape[-1] % 2 != 0:
        x = F.pad(x, (0, 2 - x.shape[-1] % 2))
    return x


def halve(x):
    return F.avg_pool1d(pad_if_odd(x), 2)


def pads_as_tensorflow_does(x):
    for _ in range(STAGES):
        if x.shape[-1] % 2 == 0:  # noqa: SIM108
            amount = 1
        else:
            amount = max(3 - x.shape[-1] % 2, 0)
        x = F.max_pool1d(F.pad(x, (amount // 2, amount - amount // 2)), 3, 2)
    return x


def needs_something_at_the_end(x):
    for _ in range(STAGES):
        x = halve(x)
    return x.view(-1, 3)


def needs_something_on_one_side(x):
    for stage in range(STAGES):
        if stage == 2 and x.shape[-1] % 2 == 0:
            x.view(-1, 3)
        x = halve(x)
    return x


def clamps_a_window(x):
    for _ in range(STAGES):
        x = halve(x)
        window = min(x.shape[-1], 3)
        x[..., :window] @ torch.ones(3)
    return x


def counts_in_a_variable(x):
    count = 0
    for _ in range(STAGES):
        if x.shape[-1] % 2 == 0:
            count += 1
        x = halve(x)
    assert count != 2
    return x


def counts_in_a_global(x):
    ODD_STAGES.clear()
    for _ in range(STAGES):
        if x.shape[-1] % 2:
            ODD_STAGES.append(None)
        x = halve(x)
    assert len(ODD_STAGES) != 2
    return x


def is_even(size):
    return 1 if size % 2 == 0 else 0


def counts_in_an_expression(x):
    count = is_even(x.shape[-1]) + is_even((x := halve(x)).shape[-1]) + is_even((x := halve(x)).shape[-1])
    assert count != 2
    return halve(halve(x))


def counts_in_a_generator(x):
    def checks(length):
        count = 0
        for _ in range(STAGES):
            count += is_even(length)
            length = (length + 1) // 2
            yield
        assert count != 2

    for _ in checks(x.shape[-1]):
        x = halve(x)
    return x


def asks_again_later(x):
    length = x.shape[-1]
    for _ in range(STAGES):
        x = halve(x)
    assert length % 2 != 0 or (length + 3) // 4 % 2 != 0
    return x


def changes_a_dtype(x):
    for stage in range(STAGES):
        if stage in (0, 2) and x.shape[-1] % 2 == 0:
            x = x.double() if x.dtype == torch.float32 else x.long()
        x = pad_if_odd(x)[..., ::2]
    return x.mean()


class CountsInAnAttribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.stage = nn.Identity(), nn.Identity()

    def forward(self, x):
        self.stage.count = 0
        for _ in range(STAGES):
            if x.shape[-1] % 2 == 0:
                self.stage.count += 1
            x = halve(x)
        assert self.stage.count != 2
        return x


def works_in_eager(model, length):
    try:
        model(torch.zeros(1, 1, length))
    except (RuntimeError, AssertionError):
        return False
    return True


@pytest.mark.parametrize(
    "model",
    [
        *[pads_as_tensorflow_does, needs_something_at_the_end, needs_something_on_one_side, clamps_a_window],
        *[counts_in_a_variable, counts_in_a_global, counts_in_an_expression, asks_again_later, changes_a_dtype],
        *[counts_in_a_generator, CountsInAnAttribute()],
    ],
)
def test_the_constraints_are_eagers(model):
    report = mt.check(model if isinstance(model, nn.Module) else function(model), mt.spec("float32[1, 1, n]"))
    assert report.ok
    for length in range(1, 100):
        meets_them = all(substitute(needed.test, {"n": length}) for needed in report.requirements)
        assert meets_them == works_in_eager(model, length), length


def test_padding_at_each_stage_does_not_multiply_paths():
    def stages(x):
        for _ in range(5):
            x = halve(x).mT
            x = halve(x).mT
        return x

    report = mt.check(function(stages), mt.spec("float32[1, h, w]"))
    assert report.ok and not report.requirements and report.path_count <= 2 * 10
    assert str(report.outputs.shape[1]) == "(h + 31) // 32" and report.outputs_where is None
    # No trace took the sides that these sizes take together.
    real = torch.rand(1, 6, 12)
    assert report.holds(h=6, w=12)
    torch.testing.assert_close(torch.as_tensor(report.program.run(real)), stages(real))


def test_a_saved_program_has_the_combinations_of_sides(tmp_path):
    report = mt.check(function(pads_as_tensorflow_does), mt.spec("float32[1, 1, n]"))
    report.all_paths().save(tmp_path / "padding.mtp")
    real = torch.rand(1, 1, 22)
    result = mt.load(tmp_path / "padding.mtp").run(real.numpy())
    torch.testing.assert_close(torch.as_tensor(result), pads_as_tensorflow_does(real))
