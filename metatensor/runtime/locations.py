"""Where in the user's program something happened: the source line, the module path, and whose code it is."""

from __future__ import annotations

import linecache
import os
import site
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
# In a clone the rules lie beside the package.
PACKAGE_FOLDERS = _PACKAGE, os.path.join(os.path.dirname(os.path.dirname(_PACKAGE)), "rules") + os.sep
_PATHS = sysconfig.get_paths()
_STANDARD_LIBRARY = _PATHS["stdlib"] + os.sep
# They only pass the model's calls on, so a report names the line that called them.
_HELPER_PACKAGES = frozenset(["einops", "jaxtyping", "beartype", "typeguard", "triton"])
_KNOWN_FILES_LIMIT = 4096

LIBRARY, USER, BOUNDARY = range(3)
# What kind of code each file holds. By file name, because hashing a code object is slow.
file_kinds: dict[str, int] = {}


class Origin(Enum):
    """Where code comes from."""

    USER = auto()
    INSTALLED = auto()
    # PyTorch and NumPy, whose globals hold nothing of a model's.
    FRAMEWORK = auto()
    PYTHON = auto()
    # This package, and the libraries that its sizes come from.
    TRACER = auto()


_ORIGIN_OF_PACKAGE = {
    "torch": Origin.FRAMEWORK,
    "numpy": Origin.FRAMEWORK,
    "metatensor": Origin.TRACER,
    "sympy": Origin.TRACER,
    "mpmath": Origin.TRACER,
    "z3": Origin.TRACER,
}


@dataclass(eq=False, slots=True)
class Scope:
    """One module of a model."""

    path: str
    type_name: str

    def __str__(self) -> str:
        return f"{self.path} ({self.type_name})" if self.path and self.type_name else self.path or self.type_name


@dataclass(frozen=True)
class SourceLocation:
    """A line of the user's code, and the module that was running it. Either may be unknown."""

    file: str | None = None
    line: int | None = None
    scope: Scope | None = None
    # A saved program names files, but must not make us read them.
    is_saved: bool = False
    # In a model that is a file of nodes: the node, as `/fc/Gemm`, and the text of the line that the file has for it.
    node: str | None = None
    quoted: str = ""

    @property
    def position(self) -> str:
        line = "" if self.file is None else f"{short_path(self.file)}:{self.line}"
        return line if self.node is None else f"node {self.node}, {line}".removesuffix(", ")

    @property
    def source(self) -> str:
        is_readable = self.file and self.line and not self.is_saved
        return linecache.getline(self.file or "", self.line or 0).strip() if is_readable else self.quoted

    def __str__(self) -> str:
        return ", ".join(str(part) for part in (self.scope, self.position) if part)

    def with_preposition(self) -> str:
        """Return text like `in classifier.0 (Linear), net.py:31` or `at net.py:31`, or nothing if neither is known."""
        if self.scope is not None:
            return f"in {self}"
        return f"at {self}" if self.position else ""

    def with_source(self) -> str:
        """Return `with_preposition()`, followed by the text of the line."""
        return f"{self.with_preposition()}    {self.source}".rstrip()


def short_path(file: str) -> str:
    """Shorten a path to be relative to the package's root or the working folder, where it lies in one."""
    _, marker, inside = file.rpartition("site-packages" + os.sep)
    return inside if marker else file.removeprefix(os.getcwd() + os.sep)


@lru_cache(4096)
def origin_of_file(file: str) -> Origin:
    """Tell whose file it is. That of a framework counts as installed, since only its module's name tells more."""
    if file.startswith(PACKAGE_FOLDERS[0]) or (file.startswith(PACKAGE_FOLDERS) and not _is_installed(_PACKAGE)):
        return Origin.TRACER
    if _is_installed(file):
        return Origin.INSTALLED
    return Origin.PYTHON if file.startswith((_STANDARD_LIBRARY, "<frozen")) else Origin.USER


def origin_of_frame(frame: FrameType) -> Origin:
    """Tell whose code a frame runs."""
    return _ORIGIN_OF_PACKAGE.get(package_of(frame)) or origin_of_file(frame.f_code.co_filename)


@lru_cache(4096)
def origin_of(module: str | None) -> Origin:
    """Tell whose module has this name. One that was never imported, as for `exec`, is the user's."""
    package = str(module).partition(".")[0]
    if package in _ORIGIN_OF_PACKAGE:
        return _ORIGIN_OF_PACKAGE[package]
    namespace = getattr(sys.modules.get(package), "__dict__", {})
    location = namespace.get("__file__") or next(iter(namespace.get("__path__", ())), None)
    if package == "__main__" or not isinstance(location, str):
        return Origin.PYTHON if package in sys.stdlib_module_names else Origin.USER
    return origin_of_file(location)


def module_of(frame: FrameType) -> str:
    """Return the name of the module whose code a frame runs."""
    return str(frame.f_globals.get("__name__"))


def package_of(frame: FrameType) -> str:
    """Return the top package of a frame's module, such as `torch` for `torch.nn.functional`."""
    return module_of(frame).partition(".")[0]


def is_our_frame(frame: FrameType) -> bool:
    """Whether the frame runs code of this package."""
    return package_of(frame) == "metatensor"


def is_own_file(file: str | None) -> bool:
    """Whether a file is the user's, as against one of Python, of an installed package or of this one."""
    return file is not None and origin_of_file(file) is Origin.USER


def frames_outward(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame, and then each of its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_installed(file: str) -> bool:
    """Whether it lies where Python installs packages, or an installer put it in another folder on the path."""
    folders = _site_folders()
    if file.startswith(folders) or (os.path.isabs(file) and os.path.realpath(file).startswith(folders)):
        return True
    roots = [os.path.join(entry, "") for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry)]
    return any(
        file.removeprefix(root).split(os.sep)[0] in _recorded_in(root) for root in roots if file.startswith(root)
    )


@lru_cache(1)
def _site_folders() -> tuple[str, ...]:
    folders = {*site.getsitepackages(), site.getusersitepackages(), _PATHS["purelib"], _PATHS["platlib"]}
    # Windows lists the environment itself, which may be the user's project.
    folders -= {sys.prefix, sys.base_prefix}
    return tuple({os.path.join(form, "") for folder in folders for form in (folder, os.path.realpath(folder))})


@lru_cache(64)
def _recorded_in(folder: str) -> frozenset[str]:
    """List the files and folders directly in `folder` that an installer lists as its own, as after `pip --target`."""
    names: set[str] = set()
    try:
        distributions = [name for name in os.listdir(folder) if name.endswith(".dist-info")]
    except OSError:
        return frozenset()
    for distribution in distributions:
        with suppress(OSError):
            rows = Path(folder, distribution, "RECORD").read_text("latin-1").splitlines()
            names.update(row.partition(",")[0].partition("/")[0] for row in rows)
    return frozenset(names)


def classify(frame: FrameType) -> int:
    """Tell a frame's part in a trace from its `Origin`.

    That is USER for the model's code, installed or not, LIBRARY for what it calls, and BOUNDARY for the tracer that
    calls it.
    """
    file = frame.f_code.co_filename
    if (known := file_kinds.get(file)) is not None:
        return known
    if frame.f_globals.get("_IS_TRACE_BOUNDARY"):
        # Above the tracer lies the caller of `trace`, who is no part of the model.
        kind = BOUNDARY
    elif origin_of_frame(frame) in (Origin.USER, Origin.INSTALLED) and package_of(frame) not in _HELPER_PACKAGES:
        kind = USER
    else:
        kind = LIBRARY
    # Generated methods, such as those of our own dataclasses, share their file name with the user's `python -c`.
    if file != "<string>" or package_of(frame) == "__main__":
        if len(file_kinds) > _KNOWN_FILES_LIMIT:
            file_kinds.clear()
        file_kinds[file] = kind
    return kind


def user_frame(frame: FrameType | None) -> FrameType | None:
    """Find the innermost frame at or above `frame` that is the user's code."""
    while frame is not None:
        kind = file_kinds.get(frame.f_code.co_filename)
        if kind is None:
            kind = classify(frame)
        if kind:
            return frame if kind == USER else None
        frame = frame.f_back
    return None


def location_of_frame(frame: FrameType | None, scope: Scope | None) -> SourceLocation:
    if frame is None:
        return SourceLocation(scope=scope)
    return SourceLocation(frame.f_code.co_filename, frame.f_lineno, scope)


def here(scope: Scope | None) -> SourceLocation:
    """Return the line of the user's code that is running."""
    return location_of_frame(user_frame(sys._getframe(1)), scope)


def warn_caller(message: str) -> None:
    """Give a warning that names the line from which this package was called."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(PACKAGE_FOLDERS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


# The attribute in which an exception keeps the innermost module that it left.
ERROR_SCOPE = "_metatensor_scope"


def location_of_error(error: BaseException) -> SourceLocation:
    """Return the innermost line of the user's code that an exception came through."""
    scope = getattr(error, ERROR_SCOPE, None)
    passed = list(traceback.walk_tb(error.__traceback__))
    if error.__cause__ is not None and all(classify(frame) != USER for frame, _ in passed):
        return location_of_error(error.__cause__)
    own = [(frame, line) for frame, line in passed if classify(frame) == USER] or passed
    if not own:
        return SourceLocation(scope=scope)
    frame, line = own[-1]
    return SourceLocation(frame.f_code.co_filename, line, scope)


def location_of_instruction(code: CodeType | None, offset: int, scope: Scope | None) -> SourceLocation:
    if code is None:
        return SourceLocation(scope=scope)
    return SourceLocation(code.co_filename, _line_at(code, offset), scope)


@lru_cache(4096)
def _line_at(code: CodeType, offset: int) -> int:
    lines = (line for start, end, line in code.co_lines() if start <= offset < end and line)
    return next(lines, code.co_firstlineno)
