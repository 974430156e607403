"""Importing the file or the module that a target names."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import os
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType


def is_file(source: str) -> bool:
    """Whether a target's source is a path, and not a module's dotted name."""
    return source.endswith(".py") or os.sep in source


def import_source(source: str) -> tuple[ModuleType, bool]:
    """Return the module, and whether a later import gives the same one.

    A file finds the modules beside it, its own package, and those of the working folder, in that order. It runs by
    itself, without its package's `__init__.py`, unless it imports from that package.
    """
    if not is_file(source):
        sys.path.insert(0, os.getcwd())
        return importlib.import_module(source), True
    path = Path(source).resolve()
    imports = _imports_of(path)
    root = _root_of(path, max([level for level, _ in imports], default=0))
    sys.path[:0] = dict.fromkeys([str(path.parent), str(root), os.getcwd()])
    names = path.with_suffix("").relative_to(root).parts
    if len(names) > 1 and any(level or _is_own_package(top, names[0], path) for level, top in imports):
        return _member_of_package(path, names), True
    return _run_alone(path), False


def _imports_of(path: Path) -> list[tuple[int, str]]:
    """For each import in a file, the number of its leading dots and its first name."""
    imports = []
    for node in ast.walk(ast.parse(path.read_bytes(), str(path))):
        if isinstance(node, ast.ImportFrom):
            imports.append((node.level, (node.module or "").partition(".")[0]))
        elif isinstance(node, ast.Import):
            imports += [(0, alias.name.partition(".")[0]) for alias in node.names]
    return imports


def _is_own_package(imported: str, package: str, path: Path) -> bool:
    """Whether a name in an import means the file's package, and not another module beside the file."""
    sibling = path.with_name(f"{imported}.py")
    return imported == package and (sibling == path or not sibling.is_file())


def _root_of(path: Path, dots: int) -> Path:
    """The folder that holds a file's outermost package. Those that its relative imports reach need no `__init__.py`."""
    folders = path.parents[min(dots, len(path.parents) - 1) :]
    return next((folder for folder in folders if not (folder / "__init__.py").is_file()), folders[-1])


def _member_of_package(path: Path, names: tuple[str, ...]) -> ModuleType:
    # The package goes before a module of the same name beside the file, as in unet/unet.py.
    sys.path.insert(0, str(path.parents[len(names) - 1]))
    package = importlib.import_module(names[0])
    if not any(path.is_relative_to(Path(folder).resolve()) for folder in getattr(package, "__path__", ())):
        raise ImportError(f"its package has the same name as {package}")
    dotted = ".".join(names)
    return importlib.import_module(dotted)


def _run_alone(path: Path) -> ModuleType:
    name = path.stem if path.stem not in sys.modules else f"_target_{path.stem}"
    found = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(path)))
    assert found is not None and found.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module
