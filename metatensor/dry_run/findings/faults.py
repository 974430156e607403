"""Whose fault it is when a script raises, and at which of its own lines."""

from __future__ import annotations

import inspect
import re
import traceback
from collections.abc import Callable, Sequence

import torch

from ...runtime.errors import Operand, OperatorError, OutOfRangeError, ShapeError
from ...runtime.locations import SourceLocation, is_our_frame, is_own_file, module_of
from ...runtime.tracebacks import frames_of
from ...symbolic import MetaTensorError, UndecidedError
from ...torch.compiled.boundaries import TOLD_OF_COMPILING
from ...torch.engine.conversion import traced_layout
from ...torch.engine.fake_tensor import FakeTensor
from ...torch.engine.missing_hardware import missing_hardware
from ...torch_messages import Message
from ...tracing.blame import blamed, error_chain, undecided_because
from ..tensors.host import is_real
from ..tensors.recorder import ScriptRecorder

# An error this few calls after a made-up value may well be about that value.
_CALLS_AFTER_A_READING = 4
# With more frames of ours than this on the stack, they are part of the recursion.
_FRAMES_OF_ONE_CALL = 50
_EMPTY_AXIS = re.compile(r"[\[ ]0[,\]]")
_CHECK_VALUES = ("torch.testing", "torch.distributions")
_ABOUT_VALUES = (AssertionError, ValueError, RuntimeError, ArithmeticError, LookupError)


class ScriptExitError(Exception):
    """The script ended itself with a status other than 0."""

    def __init__(self, code: object) -> None:
        super().__init__(f"the script exited with status {code}" if isinstance(code, int) else str(code))
        self.code = code


def error_behind(exiting: SystemExit) -> Exception:
    """The script's error that a library, such as Hydra, has turned into status 1, or else a `ScriptExitError`."""
    is_own_exit = is_own_file(frames_of(exiting)[-1].f_code.co_filename)
    if exiting.code == 1 and not is_own_exit and isinstance(exiting.__context__, Exception):
        return exiting.__context__
    error = ScriptExitError(exiting.code).with_traceback(exiting.__traceback__)
    error.__context__, error.__suppress_context__ = exiting, True
    return error


def own_lines(error: BaseException) -> list[SourceLocation]:
    """List the lines of the user's own files that an exception came through, from the innermost."""
    while error.__traceback__ is None and error.__cause__ is not None:
        error = error.__cause__
    passed = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return [SourceLocation(file, line) for file, line in reversed(passed) if is_own_file(file) and file[0] != "<"]


def operands_of(error: BaseException) -> tuple[Operand, ...]:
    """Return a rule's operands, or the tensors among the arguments of a function of PyTorch's that refused."""
    if isinstance(error, OperatorError):
        return error.operands
    for frame in reversed(frames_of(error)):
        module = module_of(frame)
        if not module.startswith(("torch.", "metatensor.")):
            break
        if module.startswith("torch.nn."):
            names, _, _, values = inspect.getargvalues(frame)
            tensors = {name: values[name] for name in names if _has_a_layout(values.get(name))}
            if tensors:
                return tuple(Operand(name, repr(traced_layout(tensor))) for name, tensor in tensors.items())
    return ()


def _has_a_layout(item: object) -> bool:
    if not isinstance(item, torch.Tensor):
        return False
    return isinstance(item, FakeTensor) or (is_real(item) and not torch.nn.parameter.is_lazy(item))


def judge_error(
    raised: Exception | None,
    refusals: Sequence[Exception],
    recorder: ScriptRecorder,
    other_part_in: Callable[[Exception], str | None],
) -> Exception | None:
    """Return the error that ended the run. Where the dry run itself may be the cause, that is an `UndecidedError`.

    `other_part_in` gives a reason for that which the recorder does not know of, such as the guard.
    """
    error = blamed(raised, refusals, is_marked=True)
    if raised is None or isinstance(raised, UndecidedError):
        return error
    if (refusal := missing_hardware(raised)) is not None:
        return refusal
    for suspect in error_chain(raised):
        if _follows_an_empty_selection(suspect, recorder):
            return undecided_because("the script stopped after made-up values had selected no element", suspect)
        if isinstance(suspect, MetaTensorError):
            continue
        if (reason := _our_part_in(suspect, recorder) or other_part_in(suspect)) is not None:
            return undecided_because(reason, suspect)
    return error


def _our_part_in(error: Exception, recorder: ScriptRecorder) -> str | None:
    if isinstance(error, RecursionError) and sum(map(is_our_frame, frames_of(error))) > _FRAMES_OF_ONE_CALL:
        return "the stack overflowed, and the dry run's own calls have a part in its depth"
    if isinstance(error, TypeError | AttributeError) and "FakeStorage" in str(error):
        return "this code needs a tensor's real storage"
    if Message.ITERATES_OVER_SCALAR.search(error) and any("Tensor(" in line.source for line in own_lines(error)[:1]):
        return "constructors such as torch.FloatTensor cannot take a list of fake tensors, though torch.tensor can"
    if TOLD_OF_COMPILING in vars(error):
        return "this code was told that it is being compiled, and Dynamo does not run in a dry run"
    if _follows_a_made_up_value(error, recorder):
        return "the script stopped right after it read a value that is made up"
    return None


def _follows_an_empty_selection(error: Exception, recorder: ScriptRecorder) -> bool:
    position = recorder.last_made_up_nothing
    if position is None:
        return False
    if isinstance(error, OperatorError):
        is_about_sizes = isinstance(error, ShapeError | OutOfRangeError)
        return is_about_sizes and any(_EMPTY_AXIS.search(operand.spec) for operand in error.operands)
    return isinstance(error, _ABOUT_VALUES) and len(recorder.tape) - position <= _CALLS_AFTER_A_READING


def _follows_a_made_up_value(error: Exception, recorder: ScriptRecorder) -> bool:
    reading = recorder.last_made_up
    if reading is None or len(recorder.tape) - reading.position > _CALLS_AFTER_A_READING:
        return False
    frames = frames_of(error)
    raiser = module_of(frames[-1])
    if isinstance(error, OperatorError) or (raiser.startswith("torch.") and not raiser.startswith(_CHECK_VALUES)):
        return False
    return isinstance(error, (*_ABOUT_VALUES, ScriptExitError)) and reading.frame in map(id, frames)
