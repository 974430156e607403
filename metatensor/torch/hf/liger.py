"""Trainer's `use_liger_kernel` where the package is missing. Its import then gets a stand-in."""

from __future__ import annotations

import sys

from ...runtime.patching import Patch

LIBRARY = "transformers.trainer"
_CHECK = "is_liger_kernel_available"


def patches() -> list[Patch]:
    """Patch the check that the package is installed, in whichever module this release makes it."""
    modules = [sys.modules.get(name) for name in (LIBRARY, "transformers.integrations.liger")]
    return [Patch(module, _CHECK, lambda original, *_: True) for module in modules if hasattr(module, _CHECK)]
