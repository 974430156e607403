"""Memory that grows with each step."""

import pytest

from tests.dry_run.loops import line_of, loop

RECURRENT = """\
import torch
model, state = torch.nn.RNNCell(64, 1024).cuda(), None
for step in range(1000):
    state = model(torch.ones(32, 64).cuda(), state)
    state.sum().backward(retain_graph=True)
"""


def test_outputs_that_are_kept_fill_the_card(dry_run):
    source = loop(before="kept = []", rows=4096, after="kept.append(out.detach())")
    answer = dry_run(source, "--budget", "1GiB")
    leak = answer["leak"]
    assert (leak["line"], leak["bytes_per_step"]) == (line_of(source, "append"), 4096 * 4 * 4)
    assert abs(leak["full_at_step"] - answer["steps_of_run"] - ((1 << 30) - answer["peak"]) / (4096 * 4 * 4)) < 6


@pytest.mark.parametrize(
    ("source", "text", "keeps_tensors"),
    [
        (loop(before="total = 0", after="total += loss"), "total +=", False),
        (loop(before="total = 0", after="total = total + model(x).sum()"), "total +", True),
        (RECURRENT, "state = model", True),
    ],
    ids=["after backward", "without backward", "hidden state"],
)
def test_a_graph_that_is_kept_is_found_at_its_line(dry_run, source, text, keeps_tensors):
    leak = dry_run(source, "--gpu", "t4")["leak"]
    assert leak["line"] == line_of(source, text)
    assert (leak["bytes_per_step"] > 0) == (leak["full_at_step"] is not None) == keeps_tensors


@pytest.mark.parametrize("after", ["total += loss.detach()", "kept.append(loss.item())", "kept[:] = [*kept[-1:], x]"])
def test_what_stays_bounded_is_no_leak(dry_run, after):
    assert dry_run(loop(before="total, kept = 0, []", after=after))["leak"] is None
