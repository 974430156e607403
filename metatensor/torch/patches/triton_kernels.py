"""An installed Triton: its launches are recorded and not run, and its driver is the modelled card's."""

from __future__ import annotations

import sys

from ...runtime.patching import Patch, instead
from ..kernels.stand_ins.triton import driver_patches, next_power_of_2, record_launch

LIBRARY = "triton.runtime"


def patches() -> list[Patch]:
    """Patch the launch of a plain kernel, and of those that would first time or compute their constants."""
    runtime = sys.modules[LIBRARY]
    kernels = runtime.JITFunction, runtime.Autotuner, runtime.Heuristics
    launches = [Patch(kind, "run", lambda _, kernel, /, *args, **kw: record_launch(*args, **kw)) for kind in kernels]
    # A dry run patches this module before `triton` itself has any function, and has no free sizes to keep.
    triton = sys.modules["triton"]
    sizes = [Patch(triton, "next_power_of_2", instead(next_power_of_2))] if hasattr(triton, "next_power_of_2") else []
    return [*launches, *sizes, *driver_patches()]
