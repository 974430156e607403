"""transformers' private names: the installed release has each, and only `transformers_private` spells them."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest
import transformers

from metatensor import transformers_private

HOME = Path(transformers_private.__file__)
LIBRARY = Path(transformers.__file__).parent
RELEASE = transformers_private.release_of(transformers.__version__)
EXPECTED = [name for name in transformers_private.NAMES if name.since <= RELEASE < (name.before or (99, 0))]
PRIVATE = re.compile(r"_[A-Za-z]\w*")
# Keys in saved configs, which are part of a file's format, and attributes of our own and of Python's.
NOT_NAMES = {"_class_name", "_use_default_values", "_load_in_4bit", "_load_in_8bit", "_handle", "_getframe"}
# These are ATen's.
NOT_NAMES |= {"_unsafe_view"}


@pytest.mark.parametrize("name", EXPECTED, ids=lambda name: name.name)
def test_transformers_still_has(name):
    source = Path(importlib.util.find_spec(name.module).origin).read_text(encoding="utf-8")
    assert re.search(rf"\b{name.name}\b", source), f"transformers {transformers.__version__} has moved {name.name}"


def private_names(source):
    """The private attributes of other objects than `self`, and the strings that are private names."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            found.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            found.add(node.value)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            found.update(alias.name for alias in node.names)
    return set(filter(PRIVATE.fullmatch, found)) - NOT_NAMES


def test_no_other_module_spells_a_private_name():
    """Any private word of the library's core modules counts, whether it is listed or not."""
    modules = [*LIBRARY.glob("*.py"), *LIBRARY.glob("quantizers/*.py"), *LIBRARY.glob("integrations/*.py")]
    theirs = {word for path in modules for word in re.findall(r"\b_\w+", path.read_text(encoding="utf-8"))}
    sources = {path: path.read_text(encoding="utf-8") for path in HOME.parent.rglob("*.py")}
    theirs -= {word for text in sources.values() for word in re.findall(r"\bself\.(_\w+)", text)}
    theirs |= {name.name for name in transformers_private.NAMES}
    users = {path: text for path, text in sources.items() if "transformers" in text and "_private" not in path.stem}
    found = {str(path): private_names(text) & theirs for path, text in users.items()}
    assert len(found) > 10 and not {path: names for path, names in found.items() if names}


def test_the_scan_sees_attributes_strings_and_imports():
    source = "from transformers.utils import _third\nmodel._first = getattr(self._own, '_second')"
    assert private_names(source) == {"_first", "_second", "_third"}
