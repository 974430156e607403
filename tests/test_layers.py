"""Imports point up the list of layers, and heavy libraries load only when they are needed."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "metatensor"
LAYERS = ["symbolic", "core", "program", "tensor", "executors", "analysis", "torch", "numpy", "report", "cli"]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_earlier_ones(layer):
    imported = set()
    for path in (PACKAGE / layer).rglob("*.py"):
        depth = len(path.relative_to(PACKAGE).parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == depth and node.module:
                imported.add(node.module.partition(".")[0])
    assert not imported & set(LAYERS[LAYERS.index(layer) + 1 :])


def test_a_static_trace_loads_no_heavy_library():
    code = (
        "import sys, metatensor as mt\n"
        "mt.trace(lambda x: (x @ x.T).relu().sum(), mt.empty(3, 4))\n"
        "print(sorted({'sympy', 'z3', 'torch', 'scipy', 'numpy', 'rich'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
