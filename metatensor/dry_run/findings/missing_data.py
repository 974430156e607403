"""Telling that a script stopped because its data is not on this machine, which is no fault of its code."""

from __future__ import annotations

import re
from contextlib import suppress

from torch.utils.data import Dataset, RandomSampler

from ...runtime.errors import OperatorError, summary_of
from ...runtime.frames import variables_of
from ...runtime.tracebacks import frames_of
from ...symbolic import SpecError
from ...tracing.blame import error_chain
from .faults import own_lines

# A line that fails to make a file lacks a folder, and would on any machine.
_WRITES = re.compile(r"""["'][wax][bt+]*["']|\.(mkdir|save\w*|write_\w+|to_csv|FileHandler|basicConfig)\(""")
# How torchvision's data sets begin their `RuntimeError`.
_NOT_DOWNLOADED = "Dataset not found"
_ASKS_FOR_A_PATH = re.compile(r"assert .*\.(exists|is_?dir|is_?file)\(")


class MissingDataError(SpecError):
    """The script needs a file or samples that this machine does not have."""


def missing_data(error: Exception) -> MissingDataError | None:
    """Return the error to report if this one, from before any training, comes of absent data."""
    if isinstance(error, OperatorError):
        return None
    for suspect in error_chain(error):
        if (lack := _lack_behind(suspect)) is not None:
            missing = MissingDataError(
                f"{lack} ({summary_of(suspect)}). A dry run reads real data, but a few samples suffice: "
                "put some in the script's format where it looks for them, with the largest among them"
            )
            missing.__cause__ = suspect
            return missing
    return None


def _lack_behind(error: Exception) -> str | None:
    line = "".join(place.source for place in own_lines(error)[:1])
    is_absent = isinstance(error, FileNotFoundError) and not _WRITES.search(line)
    is_absent |= isinstance(error, AssertionError) and _ASKS_FOR_A_PATH.match(line.strip()) is not None
    if is_absent or str(error).startswith(_NOT_DOWNLOADED):
        return "a file that the script reads is not on this machine"
    if isinstance(error, ValueError | AssertionError | LookupError | ArithmeticError | StopIteration):
        held = (item for frame in frames_of(error) for item in list(variables_of(frame).values()))
        if any(map(_is_empty_data_set, held)):
            return "the script's data set is empty"
    return None


def _is_empty_data_set(item: object) -> bool:
    # The script's own `__len__` may raise anything, as on a data set that is half built.
    with suppress(Exception):
        if isinstance(item, RandomSampler):
            return len(item.data_source) == 0
        return isinstance(item, Dataset) and len(item) == 0  # type: ignore[arg-type]
    return False
