"""Starting Python processes that work for this one."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path

_SET_PATH = "import sys; sys.path[:0] = [root for root in sys.argv[1:] if root not in sys.path]"


def python_command(program: str) -> list[str]:
    """The command that runs these statements with the same copies of this package and of PyTorch as we have."""
    torch = importlib.util.find_spec("torch")
    assert torch is not None and torch.origin is not None
    roots = Path(__file__).parents[2], Path(torch.origin).parents[1]
    # In a dry run, a child's bytecode would be listed among the files that the script changes.
    flags = ["-P", "-B"] if sys.dont_write_bytecode else ["-P"]
    return [sys.executable, *flags, "-c", f"{_SET_PATH}; {program}", *map(str, roots)]
