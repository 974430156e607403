"""Whatever is deduced from some conditions must hold at all sizes that meet them."""

from hypothesis import given, settings
from hypothesis import strategies as st

from metatensor.symbolic import Substitution, bounds
from metatensor.symbolic.facts import Facts

from .formulas import CONDITIONS, DIMS, FORMULAS, GRID, LIMITS, SYMBOLS, evaluate, solutions, term_of


@settings(max_examples=250)
@given(st.lists(LIMITS | CONDITIONS, min_size=1, max_size=5), st.sampled_from(GRID), LIMITS | CONDITIONS, FORMULAS)
def test_deductions_hold_wherever_the_facts_do(drawn, witness, question, formula):
    # As in a trace, each condition is taken the way that it goes at the witness.
    taken = [condition if evaluate(condition, witness) else ("not_", condition) for condition in drawn]
    facts = Facts()
    for condition in taken:
        facts.decide(term_of(question))
        facts.add(term_of(condition))
    assert all(facts.decide(term_of(condition)) is True for condition in taken)
    answer, rest = facts.decide(term_of(question)), facts.reduce(term_of(question))
    simpler = facts.simplify(term_of(formula))
    for sizes in solutions(taken):
        at_sizes = Substitution(sizes)
        assert answer in (None, evaluate(question, sizes))
        assert at_sizes(rest) is evaluate(question, sizes)
        assert at_sizes(simpler) == evaluate(formula, sizes)
        for name, symbol in SYMBOLS.items():
            low, high = bounds(facts.narrowed(symbol))
            assert low <= sizes[name] == at_sizes(facts.narrowed(symbol)) <= high


def test_ranges_multiples_and_equal_sizes_are_deduced():
    (a, b, c), facts = DIMS.values(), Facts()
    for condition in a // 2 >= 2, c % 4 == 0, b == a - 1:
        facts.add(condition)
    assert [facts.decide(question) for question in (a >= 4, c == 6, b >= 3, a == 5)] == [True, False, True, None]
