"""Our own calls, for what PyTorch's samples leave out. Each module has a list `ROWS`."""

import importlib
import pkgutil


def all_rows(families=None):
    names = [each.name for each in pkgutil.iter_modules(__path__) if not families or each.name in families]
    return [case for name in names for case in importlib.import_module(f"{__name__}.{name}").ROWS]
