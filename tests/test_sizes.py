"""Symbolic sizes against Python's integers, and chains of views against eager."""

import operator

import pytest
import sympy
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import metatensor as mt
from metatensor.symbolic import bounds, maximum, minimum, substitute

DIMS = {"a": mt.Dim("a"), "b": mt.Dim("b", min=0, max=40), "c": mt.Dim("c", multiple_of=4)}
VALUES = st.fixed_dictionaries(
    {"a": st.integers(1, 50), "b": st.integers(0, 40), "c": st.integers(1, 12).map(lambda n: 4 * n)}
)
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}
FORMULAS = st.recursive(
    st.sampled_from(list(DIMS)) | st.integers(-9, 9),
    lambda inner: st.tuples(st.sampled_from([*OPERATIONS, "min", "max"]), inner, inner),
    max_leaves=7,
)


def compute(formula, names, least=min, most=max):
    if not isinstance(formula, tuple):
        return names.get(formula, formula)
    operation = {**OPERATIONS, "min": least, "max": most}[formula[0]]
    return operation(*[compute(each, names, least, most) for each in formula[1:]])


def both(formula, values):
    try:
        expected = compute(formula, values)
    except ZeroDivisionError:
        assume(False)
    return expected, compute(formula, DIMS, minimum, maximum)


@settings(max_examples=1500)
@given(FORMULAS, VALUES)
def test_arithmetic_agrees_with_integers(formula, values):
    expected, size = both(formula, values)
    assert substitute(size, values) == expected
    assert bounds(size)[0] <= expected <= bounds(size)[1]


@settings(max_examples=1000)
@given(FORMULAS, FORMULAS, st.sampled_from(["eq", "ne", "lt", "le", "gt", "ge"]), VALUES)
def test_comparisons_agree_with_integers(left, right, relation, values):
    (first, first_size), (second, second_size) = both(left, values), both(right, values)
    compare = getattr(operator, relation)
    assert substitute(compare(first_size, second_size), values) is compare(first, second)


@given(FORMULAS, VALUES)
def test_sympy_gets_the_same_formula(formula, values):
    expected, size = both(formula, values)
    expression = sympy.sympify(size)
    assert expression.xreplace({each: sympy.Integer(values[each.name]) for each in expression.free_symbols}) == expected


AXES, ENDS = st.integers(-3, 2), st.none() | st.integers(-4, 5)
VIEWS = st.one_of(
    st.tuples(AXES, AXES).map(lambda axes: lambda x: x.transpose(*axes)),
    st.tuples(ENDS, ENDS, st.integers(1, 3)).map(lambda ends: lambda x: x[..., slice(*ends)]),
    st.tuples(AXES, st.integers(-2, 2)).map(lambda at: lambda x: x.select(*at)),
    AXES.map(lambda axis: lambda x: x.unsqueeze(axis)),
    AXES.map(lambda axis: lambda x: x.squeeze(axis)),
    st.tuples(AXES, st.integers(1, 2), st.integers(1, 2)).map(lambda window: lambda x: x.unfold(*window)),
    st.integers(-1, 1).map(lambda offset: lambda x: x.diagonal(offset)),
    st.sampled_from([lambda x: x.expand(2, *x.shape), lambda x: x.view(-1), lambda x: x.view(x.shape[0], -1)]),
)


@settings(max_examples=200)
@given(st.lists(VIEWS, max_size=5), st.tuples(*[st.integers(1, 5)] * 3), st.booleans())
def test_chains_of_views_agree_with_eager(views, shape, is_symbolic):
    def chain(x):
        for view in views:
            x = view(x)
        return x

    sizes = dict(zip("xyz", shape)) if is_symbolic else {}
    x = mt.empty([mt.Dim(name, example=size) for name, size in sizes.items()] or shape)
    try:
        expected = chain(torch.empty(shape))
    except (RuntimeError, IndexError):
        assert mt.check(chain, x).holds(**sizes) is False
        return
    program = mt.trace(chain, x)
    assert program.holds(**sizes)
    got = program.outputs
    assert tuple(substitute(size, sizes) for size in got.shape) == expected.shape
    if expected.numel():
        assert substitute(got.storage_offset(), sizes) == expected.storage_offset()
        for size, ours, theirs in zip(expected.shape, got.stride(), expected.stride()):
            assert size == 1 or substitute(ours, sizes) == theirs


def test_a_branch_outside_a_trace_is_refused():
    with pytest.raises(mt.UndecidedError, match="seq >= 6"):
        bool(mt.Dim("seq") > 5)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (" F32 [ batch , 8 ] ", "float32[batch, 8]"),
        ("fp16(2*seq+1)", "float16[2*seq + 1]"),
        ("torch.bfloat16[N,S,E,I]@cuda", "bfloat16[N, S, E, I]@cuda:0"),
        ("LONG[lambda, größe,]", "int64[lambda, größe]"),
        ("bf16[]", "bfloat16[]"),
    ],
)
def test_specs_read_as_people_type_them(text, shown):
    assert repr(mt.trace(lambda x: x, mt.spec(text)).outputs) == f"MetaTensor({shown})"


@settings(max_examples=600)
@given(st.lists(st.sampled_from([*"[](),+-*/%@ 019nß_.", "//", "**", "f32", "max", "cuda", "\0"]), max_size=14))
def test_the_spec_parser_refuses_cleanly_or_reads_back(tokens):
    try:
        first = mt.spec("f32[" + "".join(tokens))
    except mt.SpecError as error:
        assert "^" in str(error)
    else:
        assert repr(mt.spec(repr(first).removeprefix("MetaTensor(")[:-1])) == repr(first)


def test_formulas_stay_short():
    def convolve(x):
        for _ in range(200):
            x = mt.functional.conv1d(x, mt.empty(1, 1, 3), stride=2, padding=1)
        return x

    assert len(str(mt.trace(convolve, mt.spec("f32[1, 1, n]")).outputs.shape[2])) < 150
    joined = mt.cat([mt.spec(f"f32[n{position}]") for position in range(1000)])
    assert len(sympy.sympify(joined.shape[0]).args) == 1000
