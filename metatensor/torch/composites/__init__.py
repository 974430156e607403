"""Composite operators whose C++ wants concrete sizes, written again so that sizes stay symbolic.

Each reaches the same operators as eager's composite, so layouts, gradients and memory come out alike.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
