"""Where a node came from: its name, and the module and source line that its exporter noted."""

from __future__ import annotations

import re
from functools import cache

import onnx_ir as ir

from ..runtime.foreign_text import noted_line, printable
from ..runtime.locations import Scope, SourceLocation

_QUOTED = re.compile(r"'([^']*)'")


class Places:
    """Makes the places of one model's nodes. Nodes of the same module share a `Scope`."""

    def __init__(self) -> None:
        self._scopes: dict[str, Scope] = {}
        self._line_in = cache(noted_line)

    def scope_of(self, path: str, type_name: str = "") -> Scope:
        """The module with this path. Its class is "" if the file does not tell."""
        if path not in self._scopes:
            self._scopes[path] = Scope(path, type_name)
        return self._scopes[path]

    def of(self, node: ir.Node, number: int) -> SourceLocation:
        """The place of a node. One without a name goes by its operator and its `number` in the file."""
        notes = node.metadata_props
        name = printable(node.name or f"{node.op_type}#{number}")
        if "pkg.torch.onnx.name_scopes" in notes:
            # Each list ends with the operator itself.
            paths = _QUOTED.findall(notes["pkg.torch.onnx.name_scopes"])[:-1]
            classes = _QUOTED.findall(notes.get("pkg.torch.onnx.class_hierarchy", ""))[:-1]
            modules = {printable(path): printable(kind.rpartition(".")[2]) for path, kind in zip(paths, classes)}
        else:
            modules = {_module_in(name): ""} if name.startswith("/") and name.count("/") > 1 else {}
        scopes = [self.scope_of(path, type_name) for path, type_name in modules.items()]
        file, line, text = self._line_in(notes.get("pkg.torch.onnx.stack_trace") or node.doc_string or "")
        return SourceLocation(file, line, scopes[-1] if scopes else None, is_saved=True, node=name, quoted=text)


def _module_in(name: str) -> str:
    """`/layer1/layer1.0/conv/Conv` is in `layer1.0.conv`: a child of a container repeats the container's name."""
    parts: list[str] = []
    for part in name.split("/")[1:-1]:
        if parts and part.startswith(f"{parts[-1]}."):
            parts.pop()
        parts.append(part)
    return ".".join(parts)
