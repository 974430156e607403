"""What a run did not get to see."""

from __future__ import annotations

from types import FrameType
from typing import NamedTuple

from ..runtime.locations import SourceLocation, is_own_file, location_of_frame


class Unseen(NamedTuple):
    """A part of the real run that could need more memory, or fail."""

    what: str
    place: SourceLocation


def own_place(frame: FrameType | None) -> SourceLocation:
    """The innermost line of the user's own files that is running."""
    while frame is not None and not is_own_file(frame.f_code.co_filename):
        frame = frame.f_back
    return location_of_frame(frame, None)
