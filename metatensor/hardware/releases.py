"""The release of PyTorch whose kernels are modelled."""

from __future__ import annotations

import re
import sys
from functools import cache

# For a machine without PyTorch, which can still trace MetaTensors.
NEWEST = 2, 14


@cache
def torch_release() -> tuple[int, int]:
    """The major and minor version of the installed PyTorch, which is not imported for this."""
    version = getattr(sys.modules.get("torch"), "__version__", None) or _version_on_disk()
    numbers = re.match(r"([0-9]+)\.([0-9]+)", version)
    return NEWEST if numbers is None else (int(numbers[1]), int(numbers[2]))


def _version_on_disk() -> str:
    # It takes longer to import than a small trace does.
    from importlib import metadata

    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:
        return ""
