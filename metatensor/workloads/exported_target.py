"""A `.pt2` file of `torch.export.save` as a command's target."""

from __future__ import annotations

from ..torch.exported.module import ExportedModule
from .model import Target


def exported_target(path: str) -> Target:
    """The program as a module, with the inputs that it was exported for."""
    module = ExportedModule(path)
    notes = ["The file keeps its weights in a pickle, which is not read, so they have no values."]
    return Target(module, module.specs, module.examples, notes if module.lacks_values else [])
