"""Imports of packages of GPU kernels that this machine lacks, or cannot use.

Each `import` statement is answered on its own, and no stand-in enters `sys.modules`. So PyTorch and transformers, which
look for these packages and choose other kernels if they are there, go on seeing the machine as it is.
"""

from __future__ import annotations

import builtins
import dis
import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import FrameType, ModuleType
from typing import Any, Protocol

from ..torch_messages import Message
from .call_sites import is_in_try
from .locations import frames_outward, is_own_file, package_of
from .patching import Patch, Patcher

# Where these can be imported, their own Python code runs, and only their launches are skipped.
_USED_IF_INSTALLED = ("triton", "liger_kernel", "flash_attn", "flash_attn_3", "flash_attn_interface")
# These import without a GPU, and then refuse their calls, download code, or hide products inside Triton's kernels.
_ALWAYS_REPLACED = ("xformers", "apex", "cut_cross_entropy", "kernels")
PACKAGES = frozenset([*_USED_IF_INSTALLED, *_ALWAYS_REPLACED])
# Many projects have a module `kernels` of their own. These names tell that Hugging Face's is meant.
_OF_THE_HUB = frozenset(["get_kernel", "get_locked_kernel", "has_kernel", "kernelize", "use_kernel_forward_from_hub"])
# An installed module may ask about the card as it is imported.
_ASK_FOR_GPU = Message.NEEDS_GPU, Message.NEEDS_DRIVER
# Names the packages that the real machine has, for code that would do without them.
VARIABLE = "METATENSOR_INSTALLED"


class StandIns(Protocol):
    """What the front end supplies."""

    def module(self, name: str) -> ModuleType:
        """Make the stand-in for a module of one of `PACKAGES`."""

    def driver_patches(self) -> list[Patch]:
        """List the patches that give an installed Triton a driver. Modules ask it questions as they are imported."""


@contextmanager
def standing_in(stand_ins: Callable[[], StandIns], note: Callable[[str], None]) -> Iterator[None]:
    """A block in which such imports get stand-ins. `note` hears of the user's imports that are left to fail."""

    def give_triton_a_driver(undo: object) -> None:
        patcher.add(stand_ins().driver_patches())

    def replacement(original: Callable[..., ModuleType]) -> Callable[..., ModuleType]:
        def importing(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
            package = "" if level or not isinstance(name, str) else name.partition(".")[0]
            try:
                # Other callers, such as pickle, look in `sys.modules` afterwards. An enclosing block's is one too.
                if package not in PACKAGES or not _is_at_import(sys._getframe(1)):
                    return original(name, globals, locals, fromlist, level)
                importer = _Importer(sys._getframe(1), package, fromlist or ())
                if not importer.avoids_installed():
                    try:
                        module = original(name, globals, locals, fromlist, level)
                    except Exception as error:
                        if not importer.needs_stand_in(error, note):
                            raise
                    else:
                        if package == "triton" and importer.package not in ("triton", "torch"):
                            patcher.add_setup(give_triton_a_driver)
                        return module
                return stand_ins().module(name if fromlist else package)
            except BaseException as error:
                # The error is the importer's, so its traceback has no frame of ours.
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise

        return importing

    patcher = Patcher([Patch.made_by(builtins, "__import__", replacement)])
    with patcher.applied():
        yield


def _is_at_import(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "IMPORT_NAME"


class _Importer:
    """The code that imports one of `PACKAGES`."""

    def __init__(self, frame: FrameType, imported: str, names: Collection[str]) -> None:
        self._frame, self._imported, self.package = frame, imported, package_of(frame)
        self._names = names
        self._is_users = is_own_file(frame.f_code.co_filename)

    def _spec(self) -> ModuleSpec | None:
        loaded = sys.modules.get(self._imported)
        return find_spec(self._imported) if loaded is None else getattr(loaded, "__spec__", None)

    def _may_be_own_kernels(self) -> bool:
        return self._imported == "kernels" and _OF_THE_HUB.isdisjoint(self._names)

    def avoids_installed(self) -> bool:
        """Whether the stand-in is taken although the import would work. A user's own `kernels.py` is left alone."""
        if self._imported not in _ALWAYS_REPLACED or not self._is_users or self.package == self._imported:
            return False
        if self._names and self._may_be_own_kernels():
            return False
        spec = self._spec()
        return spec is not None and spec.origin is not None and not is_own_file(spec.origin)

    def needs_stand_in(self, error: Exception, note: Callable[[str], None]) -> bool:
        """Whether the import gets a stand-in after this error. Code that does without the package keeps the error."""
        if not (isinstance(error, ImportError | OSError) or any(message.search(error) for message in _ASK_FOR_GPU)):
            return False
        if self.package == "torch":
            # Only code that has made a kernel calls this one. The rest of PyTorch sees the machine as it is.
            return self._frame.f_code.co_name == "wrap_triton"
        if self._spec() is not None:
            # A part that this release lacks is missing on the real machine too, but an extension is not.
            lacked = error.name or "" if isinstance(error, ModuleNotFoundError) else ""
            is_part = lacked.partition(".")[0] == self._imported and not lacked.rpartition(".")[2].startswith("_")
            if is_part or self._imported in ("triton", *_ALWAYS_REPLACED):
                return False
            return self._is_users or self.package == self._imported or not self._has_fallback()
        if self._may_be_own_kernels():
            return False
        if not self._has_fallback():
            return True
        if self._is_users and self._imported in os.environ.get(VARIABLE, "").split(","):
            return True
        if self._is_users:
            note(
                f"{self._imported} is not installed here, so the code's fallback ran; "
                f"{VARIABLE}={self._imported} models a machine that has it."
            )
        return False

    def _has_fallback(self) -> bool:
        """Whether a `try` stands around this import, or around one of the imports that led to it."""
        for frame in frames_outward(self._frame):
            code = frame.f_code
            if package_of(frame) in ("importlib", "_frozen_importlib", "_frozen_importlib_external", "metatensor"):
                continue
            if _is_at_import(frame) and is_in_try(code, frame.f_lasti):
                return True
            if code.co_name != "<module>":
                return False
        return False
