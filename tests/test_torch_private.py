"""PyTorch's private names: each still exists, and only `torch_private` spells them.

This module must import whichever have moved, so it does not import the front end.
"""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from metatensor import torch_private

HOME = Path(torch_private.__file__)
ROOT = HOME.parent.parent
SOURCES = [path for folder in ("metatensor", "rules") for path in sorted((ROOT / folder).rglob("*.py")) if path != HOME]
PRIVATE = re.compile(r"_[A-Za-z]\w*")
LISTED = {part for path in torch_private.NAMES for part in path.split(".") if PRIVATE.fullmatch(part)}
OPERATORS = {part for path in torch_private.NAMES if path.startswith("torch.ops.") for part in path.split(".")}
OURS_AND_PYTHONS = {"_handle", "_handle_call", "_view", "_asdict", "_replace", "_exit", "_getframe"}


@pytest.mark.parametrize("path", torch_private.NAMES)
def test_pytorch_still_has(path):
    assert torch_private.NAMES[path].exists(), f"PyTorch {torch.__version__} has moved {path}"


def test_wrapper_arguments_are_in_pytorchs_order():
    class Wrapper(torch.Tensor):
        __torch_function__ = torch_private.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, overload, types, args=(), kwargs=None):
            return NotImplemented

    arguments = torch_private.WrapperArguments(
        Wrapper, (2, 3), (1, 2), 4, dtype=torch.half, device=torch.device("meta"), requires_grad=True, storage_size=96
    )
    made = torch_private.make_wrapper(*arguments)
    assert (type(made), made.shape, made.stride(), made.storage_offset()) == (Wrapper, (2, 3), (1, 2), 4)
    assert (made.dtype, made.device.type, made.requires_grad) == (torch.half, "meta", True)
    assert torch_private.base_storage(made).nbytes() == 96


WITH_MOVED_NAMES = """
import pytest, torch, torch.utils._python_dispatch as modes
del torch._C._swap_tensor_impl, torch.nn.Module._call_impl, modes.TorchDispatchMode, modes._disable_current_modes
from metatensor import torch_private
print(*[path for path, name in torch_private.NAMES.items() if name.is_essential and not name.exists()])
for use in lambda: __import__("metatensor.torch"), torch_private.no_modes:
    with pytest.raises(torch_private.MovedNameError) as caught:
        use()
    print(caught.value)
"""


def test_moved_names_are_told_apart_and_named_to_the_user():
    output = subprocess.check_output([sys.executable, "-c", WITH_MOVED_NAMES], text=True)
    missing, on_import, on_use = output.splitlines()
    essential = {
        "torch._C._swap_tensor_impl",
        "torch.nn.Module._call_impl",
        "torch.utils._python_dispatch.TorchDispatchMode",
    }
    assert set(missing.split()) == essential
    assert all(part in on_import for part in (*essential, torch.__version__))
    assert "_disable_current_modes" in on_use and "_disable_current_modes" not in on_import


def test_the_module_imports_only_pytorch_and_the_standard_library():
    roots = {path.partition(".")[0] for path in imported_paths(ast.parse(HOME.read_text(encoding="utf-8")))}
    assert roots - sys.stdlib_module_names == {"torch"}


def test_the_module_is_not_loaded_without_pytorch():
    code = (
        "import sys, numpy, metatensor as mt, metatensor.numpy\n"
        "mt.trace(mt.numpy.function(lambda x: x + 1), mt.spec('f32[n]')).run(numpy.ones(3, 'float32'))\n"
        "print({'torch', 'metatensor.torch_private'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def imported_paths(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module or ''}.{alias.name}" for alias in node.names)


def is_on_self(node):
    return isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")


def private_names(source, handles_pytorch=False):
    """The private names of PyTorch's in a module, whether `torch_private` lists them or not.

    In a module that handles PyTorch's objects, any private attribute counts unless the module itself defines it.
    """
    tree = ast.parse(source)
    nodes = list(ast.walk(tree))
    strings = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    paths = [*imported_paths(tree), *map(ast.unparse, attributes), *[each for each in strings if each != "torch"]]
    paths = [path for path in paths if re.fullmatch(r"torch(\.\w\w+)*", path)]
    found = {part for path in paths for part in path.split(".")}
    if handles_pytorch or paths:
        members = [member for node in nodes if isinstance(node, ast.ClassDef) for member in node.body]
        defined = {member.name for member in members if isinstance(member, ast.FunctionDef)}
        defined |= {
            ast.unparse(each) for member in members if isinstance(member, ast.Assign) for each in member.targets
        }
        defined |= {node.attr for node in attributes if is_on_self(node) and isinstance(node.ctx, ast.Store)}
        found |= {node.attr for node in attributes} - defined
        # A string may name one of ATen's operators, as the rules do.
        found |= LISTED & (defined | (set(strings) - OPERATORS))
        for node in nodes:
            if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr", "delattr"):
                found |= {each.value for each in node.args[1:2] if isinstance(each, ast.Constant)}
    return {name for name in found - OURS_AND_PYTHONS if PRIVATE.fullmatch(name)}


def test_no_other_module_spells_a_private_name():
    found = {
        str(path.relative_to(ROOT)): private_names(
            path.read_text(encoding="utf-8"), "torch" in path.relative_to(ROOT).parts
        )
        for path in SOURCES
        # Inductor's own process: a name that has moved there makes a region eager, and breaks nothing.
        if path.parent.name != "inductor" or path.name in ("client.py", "messages.py")
    }
    assert "metatensor/torch/engine/fake_tensor.py" in {Path(each).as_posix() for each in found}
    assert not {path: names for path, names in found.items() if names}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("torch._C._new_thing()", {"_C", "_new_thing"}),
        ("from torch._ops import OpOverload", {"_ops"}),
        ("from torch.cuda import _lazy_init", {"_lazy_init"}),
        ("import torch.utils._pytree as trees", {"_pytree"}),
        ("import_module('torch.jit._state')", {"_state"}),
        ("import torch\ntensor._version", {"_version"}),
        ("import torch\ngetattr(tensor, '_base', None)", {"_base"}),
        ("import torch\nvars(module)['_parameters']", {"_parameters"}),
        ("import torch\nclass Node:\n  def _graph_repr(self): pass", {"_graph_repr"}),
        ("import torch\nclass Ours:\n  def f(self, x):\n    self._own = x._handle, x._own, torch.__version__", set()),
    ],
)
def test_the_scan_sees_each_way_to_spell_one(source, expected):
    assert private_names(source) == expected
