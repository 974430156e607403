"""Reading a traceback to tell a bug of this package from an error that eager code would raise too."""

from __future__ import annotations

import dis
import traceback
from types import FrameType

from ..symbolic import MetaTensorError
from ..symbolic.errors import note_refusal
from .locations import BOUNDARY, classify, is_our_frame, module_of


def frames_of(error: BaseException) -> list[FrameType]:
    """List the frames that an error came through, from the one that caught it to the one that raised it."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def with_causes(error: BaseException) -> list[BaseException]:
    """List an error, and then each one that it was raised from or during."""
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) is not None:
        if any(earlier is link for link in chain):
            break
        chain.append(earlier)
    return chain


def note_if_our_bug(error: Exception) -> None:
    """Call this where an error leaves a patch. A bug of ours then counts even if the model's `except` hides it."""
    if not isinstance(error, MetaTensorError | RecursionError | MemoryError) and is_our_bug(error):
        note_refusal(error)


def is_our_bug(error: Exception) -> bool:
    """Whether an error arose in this package, other than by a `raise` that mirrors eager's own."""
    frame = frames_of(error)[-1]
    if not is_our_frame(frame) or classify(frame) == BOUNDARY:
        return False
    if isinstance(error, ImportError) and module_of(frame) == "metatensor.torch_private":
        # This release of PyTorch has moved a name that we need.
        return True
    opname = _failed_instruction(error)
    if opname in ("LOAD_ATTR", "STORE_ATTR") and type(error) is RuntimeError:
        # Python has other classes for a wrong attribute. A compiled property refused, such as `saved_tensors`.
        return False
    # A call that fails with no frame of its own went to C code or had the wrong arguments, as it would in eager.
    is_passed_on = opname.startswith(("CALL", "PRECALL", "CACHE")) and not isinstance(error, KeyError | NameError)
    return not (is_from_raise_statement(error) or is_passed_on or isinstance(error, ArithmeticError | OSError))


def is_from_raise_statement(error: BaseException) -> bool:
    """Whether Python code raised the error on purpose, as against compiled code or the interpreter."""
    return _failed_instruction(error).startswith(("RAISE", "RERAISE"))


def _failed_instruction(error: BaseException) -> str:
    entry = error.__traceback__
    assert entry is not None
    while entry.tb_next is not None:
        entry = entry.tb_next
    return dis.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]]
