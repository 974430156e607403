"""What takes the place of a package of GPU kernels. `runtime/missing_packages.py` decides which imports get one.

Each file here has the `EXPORTS` of one package, by their names there. They serve all of that package's modules.
"""

from __future__ import annotations

from types import ModuleType

from .modules import StandIn
from .triton import driver_patches

__all__ = ["driver_patches", "module"]


def module(name: str) -> ModuleType:
    """Make the stand-in for a package, or for one of its modules."""
    from . import apex, cut_cross_entropy, flash_attn, flash_attn_3, hub, liger_kernel, triton, xformers

    files = {
        "apex": apex,
        "cut_cross_entropy": cut_cross_entropy,
        "flash_attn": flash_attn,
        "flash_attn_3": flash_attn_3,
        "flash_attn_interface": flash_attn_3,
        "kernels": hub,
        "liger_kernel": liger_kernel,
        "triton": triton,
        "xformers": xformers,
    }
    return StandIn(name, files[name.partition(".")[0]].EXPORTS)
