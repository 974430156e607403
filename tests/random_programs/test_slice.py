"""A few dozen random programs, and proof that the oracle notices wrong answers."""

import pytest

import metatensor as mt

from .generator import INPUTS, generate
from .oracle import Grade, grade
from .program import FIRST_SEED_WITH_LOOPS, Program, Statement
from .shrinking import shrink

pytestmark = pytest.mark.filterwarnings("ignore")
FOLD = Program(0, INPUTS[-1], (Statement("v0 = x * 2", "v0"), Statement("v1 = v0.view(-1, 2)", "v1")))


def test_a_slice_of_the_sweep(tmp_path):
    graded = [(program, grade(program, tmp_path)) for program in map(generate, range(60))]
    for program, outcome in graded:
        assert outcome.grade <= Grade.UNDECIDED, f"{outcome.kind}\n{outcome.detail}\n{program.source}"
    assert sum(outcome.grade is Grade.UNDECIDED for _, outcome in graded) <= len(graded) // 10


def test_a_slice_of_the_programs_with_loops(tmp_path):
    for program in map(generate, range(FIRST_SEED_WITH_LOOPS, FIRST_SEED_WITH_LOOPS + 8)):
        outcome = grade(program, tmp_path)
        assert outcome.grade <= Grade.UNDECIDED, f"{outcome.kind}\n{outcome.detail}\n{program.source}"


# Each stands for a kind of wrong answer that the slice does not reach.
RARE = [901364, 901556, 901724, 902012, 902419, 904651, 910000, 911001, 912034, 913561, 913566, 920275, 921490, 923783]
RARE += [910855, 924299, 924949, 1000307, 1000677, 1002234, 1003392, 1012779, 1500131, 2001385, 2200361]
RARE += [5002457, 5101177, 5102222]


@pytest.mark.parametrize("seed", RARE)
def test_a_rare_program_gets_no_wrong_answer(seed, tmp_path):
    program = generate(seed)
    outcome = grade(program, tmp_path)
    assert outcome.grade <= Grade.UNDECIDED, f"{outcome.kind}\n{outcome.detail}\n{program.source}"


def test_a_seed_always_gives_the_same_program():
    assert generate(7).source == generate(7).source != generate(8).source


@pytest.mark.parametrize(
    ("owner", "method", "stand_in", "expected"),
    [
        (mt.Report, "holds", lambda *_, **__: True, (Grade.WRONG, "holds, but eager fails")),
        (mt.Report, "holds", lambda *_, **__: False, (Grade.WRONG, "does not hold, but eager works")),
        (mt.Report, "holds", lambda *_, **__: None, (Grade.UNDECIDED, "holds is None")),
        (mt.Program, "run", lambda _, x, *__, **___: [x, x, x], (Grade.WRONG, "run gives values, but eager fails")),
        (mt.Program, "run", lambda *_, **__: {}[0], (Grade.CRASH, "KeyError in <lambda>")),
    ],
)
def test_the_oracle_notices(owner, method, stand_in, expected, tmp_path, monkeypatch):
    assert grade(FOLD, tmp_path).grade is Grade.RIGHT
    monkeypatch.setattr(owner, method, stand_in)
    outcome = grade(FOLD, tmp_path)
    assert (outcome.grade, outcome.kind) == expected


def test_shrinking_keeps_what_matters(tmp_path, monkeypatch):
    monkeypatch.setattr(mt.Report, "holds", lambda *_, **__: True)
    shrunk, _ = shrink(FOLD, grade(FOLD, tmp_path), tmp_path)
    assert [each.code for each in shrunk.statements] == ["v0 = x", "v1 = v0.view(-1, 2)"]
