"""Reading what follows the colon of a target, such as `Net(Config(width=64), heads=4).encode`.

The text is parsed and never evaluated. It can name things of the user's module, and build classes from literals.
"""

from __future__ import annotations

import ast
import inspect
import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ..runtime.locations import is_own_file
from .model import TargetError

_UNREADABLE = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)
_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".gguf")


@dataclass(frozen=True)
class Reference:
    """A dotted `name` in the file or package `source`, perhaps with a `call`, and then perhaps with `attributes`."""

    source: str
    name: str
    call: ast.Call | None = None
    attributes: tuple[str, ...] = ()


def read_reference(text: str) -> Reference:
    """A path may hold colons, and so may an argument, so the colon is the last one after which a name can be read."""
    for colon in [index for index, character in reversed(list(enumerate(text))) if character == ":" and index]:
        with suppress(*_UNREADABLE):
            start, names = _chain(ast.parse(text[colon + 1 :].strip(), mode="eval").body)
            if isinstance(start, ast.Name):
                return Reference(text[:colon], ".".join([start.id, *names]))
            if isinstance(start, ast.Call) and (name := _dotted(start.func)):
                return Reference(text[:colon], name, start, tuple(names))
    raise TargetError(f"cannot read the target {text!r}; {_advice(text)}")


def _advice(text: str) -> str:
    """What to write in place of a target that names no model."""
    path = Path(text)
    if path.suffix == ".py" and (names := _definitions(path)):
        return f"name a class or a function of it, as in {text}:{names[-1]}. It has: {', '.join(names[:20])}"
    if path.suffix in _WEIGHT_SUFFIXES:
        return "it is a file of weights. Name the model's code, as in net.py:Net, or an .onnx or a .pt2 file"
    is_repository = re.fullmatch(r"[\w-]+/[\w.-]+", text) and path.suffix != ".py" and not os.path.exists(path.parent)
    if is_repository or os.path.isfile(path / "config.json"):
        return f"for a model of Hugging Face, write hf:{text}"
    return (
        "write file.py:name, 'file.py:Net(64, heads=4).method', package.module:name, hf:ID, an .onnx or a .pt2 file, "
        "or a saved program"
    )


def _definitions(path: Path) -> list[str]:
    """The public functions and then the classes of a file, which is not run."""
    with suppress(OSError, *_UNREADABLE):
        body = ast.parse(path.read_bytes()).body
        functions = [node.name for node in body if isinstance(node, ast.FunctionDef)]
        classes = [node.name for node in body if isinstance(node, ast.ClassDef)]
        return [name for name in functions + classes if not name.startswith("_")]
    return []


def _chain(node: ast.expr) -> tuple[ast.expr, list[str]]:
    """For `start.a.b`, the start and the names."""
    names: list[str] = []
    while isinstance(node, ast.Attribute):
        names.insert(0, node.attr)
        node = node.value
    return node, names


def _dotted(node: ast.expr) -> str | None:
    start, names = _chain(node)
    return ".".join([start.id, *names]) if isinstance(start, ast.Name) else None


def look_up(holder: object, name: str, label: str) -> Any:
    """The attribute with a dotted name. `label` names the holder in an error."""
    found: Any = holder
    for part in name.split("."):
        if part.startswith("__") or not hasattr(found, part):
            members = {**vars(type(found)), **getattr(found, "__dict__", {})}
            choices = [key for key, member in members.items() if callable(member) and not key.startswith("_")]
            raise TargetError(f"{label} has no {name}; it has: {', '.join(choices[:20]) or 'nothing to call'}")
        found = getattr(found, part)
    return found


class ArgumentReader:
    """Turns the arguments of a call into objects, with the names of one module."""

    def __init__(self, module: ModuleType, label: str) -> None:
        self._module, self._label = module, label

    def of_target(self, reference: Reference) -> tuple[list[Any], dict[str, Any]]:
        """The arguments of the target's own call, which may not reach into a library that the module imports."""
        assert reference.call is not None
        first = look_up(self._module, reference.name.partition(".")[0], self._label)
        is_imported = isinstance(first, ModuleType) and not first.__name__.startswith(f"{self._module.__name__}.")
        if is_imported and not _may_be_built(look_up(self._module, reference.name, self._label)):
            raise TargetError(f"{reference.name} is not of {self._label}; name a function there that calls it")
        return self._of_call(reference.call)

    def _of_call(self, call: ast.Call) -> tuple[list[Any], dict[str, Any]]:
        if any(keyword.arg is None for keyword in call.keywords):
            raise TargetError(f"cannot read `{ast.unparse(call)}`; write each keyword out")
        return list(map(self._value, call.args)), {
            str(keyword.arg): self._value(keyword.value) for keyword in call.keywords
        }

    def _value(self, node: ast.expr) -> Any:
        with suppress(*_UNREADABLE):
            return ast.literal_eval(node)
        if isinstance(node, ast.List | ast.Tuple):
            items = list(map(self._value, node.elts))
            return items if isinstance(node, ast.List) else tuple(items)
        if isinstance(node, ast.Dict) and all(isinstance(key, ast.Constant) for key in node.keys):
            return {self._value(key): self._value(value) for key, value in zip(node.keys, node.values) if key}
        if name := _dotted(node):
            return look_up(self._module, name, self._label)
        if isinstance(node, ast.Call) and (name := _dotted(node.func)):
            kind = look_up(self._module, name, self._label)
            if _may_be_built(kind):
                args, kwargs = self._of_call(node)
                return kind(*args, **kwargs)
        raise TargetError(
            f"cannot read the argument `{ast.unparse(node)}`; it must be a literal, a name of {self._label}, "
            "or a config class or a layer with such arguments"
        )


def _may_be_built(kind: object) -> bool:
    """One of the user's own classes, a config or a layer."""
    if not inspect.isclass(kind):
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_layer = any(base.__module__.startswith("torch.nn.") for base in kind.__mro__)
    return is_layer or is_dataclass(kind) or kind.__name__.endswith("Config") or is_own_file(file)


def literal(text: str) -> object:
    """The value of `--arg`. A word that is no literal is text, as `mode=train` is."""
    words = {"true": True, "false": False, "none": None, "null": None}
    try:
        return ast.literal_eval(text.strip())
    except _UNREADABLE:
        return words.get(text.strip().lower(), text.strip())
