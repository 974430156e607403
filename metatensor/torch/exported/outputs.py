"""Putting an exported program's flat results into the containers that its model returned."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from ...runtime.foreign_text import printable
from .archive import Document


def result_tree(module: Document, count: int) -> Any:
    """The containers of a program's `count` results, with the number of each in its place.

    A class of the model's, such as a named tuple or transformers' outputs, becomes a dict of its fields.
    """
    fields = {name: entry["field_names"] for name, entry in module.get("treespec_namedtuple_fields", {}).items()}
    root = next(call for call in module["module_call_graph"] if not call["fqn"])
    _, spec = json.loads(root["signature"]["out_spec"])
    numbers = iter(range(count + 1))
    tree = _built(spec, fields, numbers)
    if next(numbers, None) != count:
        raise ValueError("the structure of the outputs does not fit their number")
    return tree


def _built(spec: Document, fields: Document, numbers: Iterator[int]) -> Any:
    if spec["type"] is None:
        return next(numbers, None)
    children = [_built(child, fields, numbers) for child in spec["children_spec"]]
    keys = _keys_in(spec["context"], fields)
    if keys is not None and len(set(keys)) == len(children):
        return dict(zip(keys, children))
    return children if spec["type"] == "builtins.list" else tuple(children)


def _keys_in(context: Any, fields: Document) -> list[str | int] | None:
    """The keys that a container's context lists. A dataclass lists its fields, and then those that are None."""
    try:
        keys = (fields.get(context) or json.loads(context)) if isinstance(context, str) else context
    except ValueError:
        return None
    if isinstance(keys, list) and keys and isinstance(keys[0], list):
        keys = keys[0]
    if not isinstance(keys, list) or not all(isinstance(key, str | int) for key in keys):
        return None
    return [key if isinstance(key, int) else printable(key) for key in keys]


def filled(tree: Any, results: Sequence[Any]) -> Any:
    """The containers of `result_tree` with the results in them."""
    if isinstance(tree, int):
        return results[tree]
    if isinstance(tree, dict):
        return {key: filled(child, results) for key, child in tree.items()}
    return type(tree)(filled(child, results) for child in tree)
