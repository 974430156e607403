"""Analyses ask for traits. One that knew an operator by its name would shut plug-ins out."""

import ast
from pathlib import Path

import pytest

import metatensor as mt
from metatensor.analysis.memory.cost import SteadyStep
from metatensor.api.program import graph_of
from metatensor.core.registry import all_operators
from metatensor.rules import Family, fresh

ANALYSIS = Path(mt.__file__).parent / "analysis"
# These know the values of some operators by their names.
EXCUSED = {"check/value_sampling.py", "paths/value_loops.py"}


def is_operators_name(tree):
    """Such as `node.operator`, `call.operator.name` or `operator.root.stem`."""
    if not isinstance(tree, ast.Attribute):
        return False
    owner = ast.unparse(tree.value).rpartition(".")[2]
    if tree.attr == "operator":
        return owner not in ("call", "error") and isinstance(tree.ctx, ast.Load)
    return tree.attr in ("name", "stem") and owner in ("operator", "root", "base", "member")


def lines_that_test_a_name(source):
    """Where a name is compared with anything but another operator's, is looked up, or has a method called on it."""
    module, variables, lines = ast.parse(source), set(), set()
    for tree in ast.walk(module):
        if isinstance(tree, ast.Assign):
            sides = [getattr(side, "elts", [side]) for side in (tree.targets[0], tree.value)]
            variables |= {ast.unparse(target) for target, value in zip(*sides) if is_operators_name(value)}

    def is_name(tree):
        return is_operators_name(tree) or (isinstance(tree, ast.Name) and tree.id in variables)

    for tree in ast.walk(module):
        match tree:
            case ast.Compare(left, _, [right]):
                is_test = is_name(left) != is_name(right)
            case ast.Subscript(_, key) | ast.Match(key) | ast.Call(ast.Attribute(_, "get"), [key, *_]):
                is_test = is_name(key)
            case ast.Call(ast.Attribute(owner)):
                is_test = is_name(owner)
            case _:
                is_test = False
        if is_test:
            lines.add(tree.lineno)
    return sorted(lines)


@pytest.mark.parametrize(
    ("source", "is_found"),
    [
        ('node.operator == "mm"', True),
        ("call.operator.name in PRODUCTS", True),
        ('"conv" in operator.root.stem', True),
        ("HANDLERS.get(node.operator)", True),
        ('node.operator.startswith("_fft")', True),
        ('name, other = node.call.operator.name, 1\nname != "mm"', True),
        ("one.operator != other.operator", False),
        ("node.call.operator.family is Family.SORT", False),
        ('f"{node.operator} fails"', False),
    ],
)
def test_the_search_finds_each_way_to_test_a_name(source, is_found):
    assert bool(lines_that_test_a_name(source)) == is_found


def test_no_analysis_tests_an_operators_name():
    found = {
        path.relative_to(ANALYSIS).as_posix(): lines
        for path in ANALYSIS.rglob("*.py")
        if (lines := lines_that_test_a_name(path.read_text()))
    }
    assert found.keys() <= EXCUSED, found


def test_a_plug_in_joins_a_family(monkeypatch):
    monkeypatch.setattr("metatensor.core.registry._operators", {op.name: op for op in all_operators()})

    @mt.rule("look_up", family=Family.EMBEDDING)
    def look_up(weight: mt.Layout, indices: mt.Layout) -> mt.Layout:
        return fresh(weight, (*indices.shape, weight.shape[1]))

    memory = mt.estimate_memory(lambda ids: mt.ops.look_up(mt.zeros(9, 4), ids), mt.spec("int64[b, s]"))
    assert SteadyStep(graph_of(memory.program), {"b": 2, "s": 5}).tokens == 10
