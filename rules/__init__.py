"""The built-in rules, one module for each operator family. Importing this package registers them all."""

import importlib
import pkgutil

from metatensor.core.axis_flows import axis_flow
from metatensor.core.checks import require, scratch, value_dependent_size
from metatensor.core.operands import axis_of, broadcast_shapes, same_device, same_dtype
from metatensor.core.operators import Family
from metatensor.core.registry import mark_built_in
from metatensor.core.strides import fresh, like
from metatensor.core.traits import Combine
from metatensor.values.ranges import ValueRange

# What a rule of your own builds on.
__all__ = [
    "Combine",
    "Family",
    "ValueRange",
    "axis_flow",
    "axis_of",
    "broadcast_shapes",
    "fresh",
    "like",
    "require",
    "same_device",
    "same_dtype",
    "scratch",
    "value_dependent_size",
]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
mark_built_in()
