"""Every exported name, and every public method and property of an exported class, has a docstring of its own."""

import ast
import dataclasses
import functools
import importlib
import inspect
import itertools
from pathlib import Path
from typing import NamedTuple

import click
import pytest

import metatensor
from tests.released.surface import MODULES

PACKAGE = Path(metatensor.__file__).parent
ACCESSORS = property, functools.cached_property, classmethod, staticmethod


def has_docstring(item):
    """Neither a base class's docstring counts, nor the list of fields that a dataclass or named tuple is given."""
    text = vars(item).get("__doc__") if inspect.isclass(item) else item.__doc__
    is_generated = inspect.isclass(item) and (text or "").startswith(f"{item.__name__}(")
    return bool(text and text.strip()) and not is_generated


@functools.cache
def documented_variables():
    """An alias such as `Size` cannot carry a docstring, so a string follows its assignment in the source."""
    found = set()
    for path in PACKAGE.rglob("*.py"):
        for statement, following in itertools.pairwise(ast.parse(path.read_text(encoding="utf-8")).body):
            is_text = isinstance(following, ast.Expr) and isinstance(getattr(following.value, "value", None), str)
            if is_text and isinstance(statement, ast.Assign | ast.AnnAssign):
                targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
                found.update(ast.unparse(target) for target in targets)
    return found


def is_ours(cls):
    return cls.__module__.partition(".")[0] in ("metatensor", __name__.partition(".")[0])


def undocumented(name, item):
    """The name, and those of a class's members, where a docstring is missing."""
    if inspect.isroutine(item) or inspect.isclass(item) or inspect.ismodule(item) or isinstance(item, click.Command):
        is_documented = has_docstring(item)
    else:
        is_documented = name in documented_variables() or (is_ours(type(item)) and has_docstring(type(item)))
    missing = [] if is_documented else [name]
    if inspect.isclass(item):
        members = {key: each for base in reversed(item.__mro__) if is_ours(base) for key, each in vars(base).items()}
        for key, member in members.items():
            is_code = inspect.isfunction(member) or isinstance(member, ACCESSORS)
            if is_code and not key.startswith("_") and not has_docstring(member):
                missing.append(f"{name}.{key}")
    return missing


@pytest.mark.parametrize("module_name", [*MODULES, "metatensor.cli", "metatensor.symbolic", "metatensor.tensor.tensor"])
def test_what_a_module_exports_is_documented(module_name):
    module = importlib.import_module(module_name)
    missing = [each for name in module.__all__ for each in undocumented(name, getattr(module, name))]
    assert not missing, f"no docstring: {', '.join(missing)}"


def test_inherited_and_generated_docstrings_do_not_count():
    class Base:
        """Documented."""

        def overridden(self):
            """Documented."""

        @property
        def inherited(self):
            pass

    class Child(Base):
        def overridden(self):
            pass

    @dataclasses.dataclass
    class Record:
        field: int

    class Pair(NamedTuple):
        field: int

    assert undocumented("Child", Child) == ["Child", "Child.overridden", "Child.inherited"]
    assert undocumented("Record", Record) == ["Record"]
    assert undocumented("Pair", Pair) == ["Pair"]
    assert undocumented("Alias", int | str) == ["Alias"]
