"""Every import points down the list of layers, and heavy libraries load only when they are needed."""

import ast
import graphlib
import re
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# For each folder with folders in it, its parts from the top. A part may import only those after it. `*` stands for the
# folder's own files that are not named.
LAYERS = {
    "metatensor": [
        *["__main__", "cli", "report", "dry_run", "workloads"],
        *["testing", "*", "api", "fft", "functional", "linalg"],
        *[
            "torch",
            "onnx",
            "numpy",
            "tensor",
            "analysis",
            "inductor",
            "executors",
            "hardware",
            "tracing",
            "graph",
            "rules",
            "values",
        ],
        *["core", "runtime", "symbolic", "torch_messages", "torch_private", "transformers_private"],
    ],
    "metatensor.analysis": ["rows", "check", "memory", "paths"],
    "metatensor.onnx": ["annotating", "graph_builder", "walk", "model", "operators", "*"],
    "metatensor.graph": ["io", "*"],
    "metatensor.torch": [
        *[
            "*",
            "exported",
            "steps",
            "trace",
            "patches",
            "module_copies",
            "compiled",
            "torchscript",
            "hf",
            "kernels",
            "sparse",
            "composites",
            "distributed",
            "cuda",
            "engine",
        ]
    ],
    "metatensor.workloads": [
        "__init__",
        "plans",
        "request",
        "trace_cache",
        "first_pass",
        "losses",
        "preparation",
        "targets",
        "exported_target",
        "hub",
        "adapters",
        "quantization",
        "*",
    ],
    "metatensor.dry_run": [
        *[
            "process",
            "run",
            "commands",
            "adding_up",
            "world",
            "messages",
            "skipping",
            "findings",
            "ranks",
            "libraries",
            "tensors",
            "isolation",
            "filesystem",
            "network",
            "guards",
            "*",
        ]
    ],
}
# The files of these define the operators of one tensor class, or of terms, and so need each other.
WITH_CIRCLES = ("metatensor.numpy.", "metatensor.tensor.", "metatensor.symbolic.")
SOURCES = {
    **{".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "metatensor").rglob("*.py")},
    **{f"metatensor.rules.{path.stem}": path for path in (ROOT / "rules").glob("*.py")},
}


def rank_in(folder, name):
    """The place among a folder's layers of the part that holds a dotted name."""
    part, layers = name.removeprefix(f"{folder}.").partition(".")[0], LAYERS[folder]
    return layers.index(part if part in layers else "*")


def imports_in(module, source):
    """The modules of ours that a file imports anywhere: in functions, and for type checkers too."""
    found = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            found += [f"{base}.{alias.name}" for alias in node.names]
    return [name for name in found if name.partition(".")[0] == "metatensor"]


def upward_imports(module, source):
    folders = [folder for folder in LAYERS if module.startswith(f"{folder}.")]
    return [
        name
        for name in imports_in(module, source)
        if any(
            f"{name}.".startswith(f"{folder}.") and rank_in(folder, name) < rank_in(folder, module)
            for folder in folders
        )
    ]


def names_in_strings(source):
    """Strings that are, or begin, the path of a module of ours. They could be imported out of this test's sight."""
    found = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and re.search(r"import_module|__import__|modules", ast.unparse(node.func)):
            # The dot that joins the parts of a name begins no relative path.
            argument = " ".join(map(ast.unparse, node.args[:1])).replace("'.'.join", "")
            found += re.findall(r"['\"](metatensor\b[^'\"]*|\.[^'\"]*)", argument)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"metatensor\.[\w.]+:\w*", str(node.value)):
            found.append(node.value)
    return found


@pytest.mark.parametrize("folder", LAYERS)
def test_every_folder_has_a_layer(folder):
    parts = [module.removeprefix(f"{folder}.").split(".") for module in SOURCES if module.startswith(f"{folder}.")]
    assert {part[0] for part in parts if len(part) > 1} <= set(LAYERS[folder]) <= {part[0] for part in parts} | {"*"}


def test_a_layer_imports_only_those_below_it():
    sources = {module: path.read_text() for module, path in SOURCES.items()}
    assert not {module: found for module, text in sources.items() if (found := upward_imports(module, text))}
    assert not {module: found for module, text in sources.items() if (found := names_in_strings(text))}


def test_files_import_each_other_in_no_circle():
    needs = {
        module: {file for name in imports_in(module, path.read_text()) for file in (name, name.rpartition(".")[0])}
        for module, path in SOURCES.items()
        if not module.startswith(WITH_CIRCLES)
    }
    assert list(graphlib.TopologicalSorter(needs).static_order())


@pytest.mark.parametrize(
    "source",
    [
        "from ..analysis.memory import PathMemory",
        "from .. import analysis",
        "from .. import trace",
        "import metatensor",
        "def f():\n    import metatensor.torch.trace.mode",
        "if TYPE_CHECKING:\n    from metatensor.graph import graph",
        "importlib.import_module('metatensor.rules')",
        "importlib.import_module(f'metatensor.{name}')",
        "importlib.import_module('..graph', __package__)",
        "sys.modules.get('metatensor.torch')",
        "REFERENCE = 'metatensor.graph.io.saving:encode'",
    ],
)
def test_no_way_of_importing_upward_goes_unseen(source):
    assert upward_imports("metatensor.core.example", source) or names_in_strings(source)


def test_a_static_trace_loads_no_heavy_library():
    code = (
        "import sys, metatensor as mt\n"
        "mt.trace(lambda x: (x @ x.T).relu().sum(), mt.empty(3, 4))\n"
        "print(sorted({'sympy', 'z3', 'torch', 'scipy', 'numpy', 'rich'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
