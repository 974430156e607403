"""Whose fault an exception in a trace is: the model's, or ours."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

from ..runtime.errors import InternalError, OperatorError, UnsupportedOpError, summary_of
from ..runtime.locations import USER, classify, is_our_frame, location_of_error
from ..runtime.tracebacks import frames_of, is_from_raise_statement, is_our_bug
from ..symbolic import MetaTensorError, Term, UndecidedError
from ..torch_messages import Message

# Errors that say that we cannot follow the model.
_REFUSALS = (UndecidedError, UnsupportedOpError)
_HINT = (
    "if the function is PyTorch or NumPy code, mark it with metatensor.torch.function or metatensor.numpy.function, "
    "or pass --frontend"
)


def blamed(raised: Exception | None, refusals: Sequence[Exception], is_marked: bool) -> Exception | None:
    """Return the error that ended a trace. What we or our fake tensors caused becomes an `UndecidedError`.

    That holds too if the model caught it, or if any other code raised another error in its place.
    `is_marked` says that the front end was asked for, and is not merely the default.
    """
    swallowed = next((noted for noted in refusals if noted is not raised and _was_caught_by_the_model(noted)), None)
    if swallowed is not None:
        return _as_ours(swallowed, is_marked) or swallowed
    if raised is None or isinstance(raised, _REFUSALS):
        return raised
    # A failure that PyTorch hands from one thread to another, or through TorchScript, is in no chain.
    failures = [noted for noted in refusals if isinstance(noted, InternalError) or not isinstance(noted, _REFUSALS)]
    for suspect in (*error_chain(raised), *filter(_has_left_this_package, failures)):
        if (error := _as_ours(suspect, is_marked)) is not None:
            return error
    return raised


@contextmanager
def internal_errors_as_ours() -> Iterator[None]:
    """Take an exception from an analysis as our bug, since the model's stay inside its traces."""
    try:
        yield
    except MetaTensorError:
        raise
    except Exception as error:
        raise InternalError.of(error) from error


def error_chain(error: Exception) -> list[Exception]:
    """List an error, and the earlier ones that code outside this package caught before it raised this one."""
    chain: list[BaseException] = [error]
    for link in chain:
        members = link.exceptions if isinstance(link, BaseExceptionGroup) else ()
        for earlier in (link.__cause__, link.__context__, *members):
            is_new = all(earlier is not seen for seen in chain)
            # `sys.exit(1)` in an `except` block links to what it handles.
            if earlier is not None and is_new and (isinstance(earlier, SystemExit) or _has_left_this_package(earlier)):
                chain.append(earlier)
    return [link for link in chain if isinstance(link, Exception)]


def undecided_because(reason: str, cause: Exception) -> UndecidedError:
    """Make the error that replaces `cause`, at the same line of the user's."""
    return _in_place_of(cause, UndecidedError(f"{reason} ({summary_of(cause)})"))


def _as_ours(suspect: Exception, is_marked: bool) -> Exception | None:
    """Return the error to report if we caused this one, and None if eager code would raise it too."""
    if isinstance(suspect, _REFUSALS):
        return suspect
    if isinstance(suspect, MetaTensorError | RecursionError | MemoryError) or suspect.__traceback__ is None:
        return None
    if _comes_from_a_fake_value(suspect, is_marked):
        advice = "" if is_marked else f"; {_HINT}"
        reason = f"this code cannot take the fake tensors and sizes of a trace ({summary_of(suspect)}){advice}"
        return _in_place_of(suspect, UndecidedError(reason))
    return _in_place_of(suspect, InternalError.of(suspect)) if is_our_bug(suspect) else None


def _in_place_of(cause: Exception, error: UndecidedError) -> UndecidedError:
    error.place, error.__cause__ = location_of_error(cause), cause
    return error


def _was_caught_by_the_model(error: Exception) -> bool:
    """Whether the traceback starts in the model's code, which has then caught the exception."""
    return error.__traceback__ is not None and classify(error.__traceback__.tb_frame) == USER


def _has_left_this_package(error: BaseException) -> bool:
    """Whether it reached another's code. One that we caught before that was part of our own control flow."""
    return error.__traceback__ is not None and not is_our_frame(error.__traceback__.tb_frame)


def _comes_from_a_fake_value(error: Exception, is_marked: bool) -> bool:
    if isinstance(error, AttributeError) and isinstance(error.obj, Term):
        return hasattr(int, error.name or "") or hasattr(float, error.name or "")
    if isinstance(error, RuntimeError) and Message.CONSTRUCTOR_GOT_FAKE_TENSOR.search(error):
        return True
    if is_marked or not isinstance(error, TypeError | AttributeError) or "MetaTensor" not in str(error):
        return False
    # Code that is written for MetaTensors can be wrong about them, as eager code can be about tensors.
    tensor_class = getattr(sys.modules.get("torch"), "Tensor", None)
    is_pytorchs_method = isinstance(error, AttributeError) and hasattr(tensor_class, error.name or "")
    return is_pytorchs_method or _involves_a_library(error)


def _involves_a_library(error: Exception) -> bool:
    modules = [item.__name__ for item in frames_of(error)[-1].f_globals.values() if isinstance(item, ModuleType)]
    return any(name.partition(".")[0] in ("torch", "numpy", "scipy") for name in modules)


def is_operators_refusal(error: BaseException | None) -> bool:
    """Whether a rule, a library's compiled code or Python's arithmetic raised it, and no `raise` of the model's did."""
    if isinstance(error, OperatorError | ZeroDivisionError):
        return True
    if not isinstance(error, RuntimeError | IndexError) or error.__traceback__ is None:
        return False
    return not is_from_raise_statement(error)
