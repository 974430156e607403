"""The ONNX operators, one module for each family, written with MetaTensors. `registry.py` says how."""

from __future__ import annotations

import importlib
import pkgutil

from .registry import OPERATORS, OnnxOperator

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def find_operator(domain: str, name: str, opset: int) -> OnnxOperator | None:
    """The function for an operator in a model of this opset, if there is one."""
    for version in OPERATORS.get((domain, name), ()):
        if version.since <= opset:
            return version
    return None
