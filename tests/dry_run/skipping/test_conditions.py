"""The round in which a condition changes, against trying each round in turn."""

import operator

from hypothesis import given
from hypothesis import strategies as st

from metatensor.dry_run.skipping import probes
from metatensor.dry_run.skipping.conditions import Line, events

LINES = st.builds(Line, st.integers(-60, 60), st.integers(-5, 5))
ROUNDS = range(1, 200)


def at(line, round):
    return line.value + line.slope * round


@given(LINES, LINES, st.sampled_from(["<", ">"]))
def test_a_comparison_is_run_in_the_round_in_which_it_changes(left, right, kind):
    compare = {"<": operator.lt, ">": operator.gt}[kind]
    changes = [
        round for round in ROUNDS if compare(at(left, round), at(right, round)) != compare(left.value, right.value)
    ]
    assert [event.round for event in events({("site", kind, 0): left, ("site", kind, 1): right})] == changes[:1]


@given(LINES, LINES)
def test_no_round_is_skipped_in_which_two_counters_meet(left, right):
    meetings = [round for round in ROUNDS if at(left, round) == at(right, round)]
    if left.value != right.value and meetings:
        assert [event.round for event in events({("site", "==", 0): left, ("site", "==", 1): right})] == meetings


@given(st.integers(0, 100), st.integers(2, 30), st.data())
def test_a_periodic_condition_is_run_in_the_round_in_which_it_holds(value, period, data):
    wanted = probes.operands["period", "%", 2] = data.draw(st.integers(0, period - 1))
    (event,) = events({("period", "%", 0): Line(value, 1), ("period", "%", 1): Line(period, 0)})
    assert event.round == next(round for round in ROUNDS if (value + round) % period == wanted)
