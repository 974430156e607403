"""Debug messages through `logging`, which is not imported for them: that would add a twentieth to our own import."""

from __future__ import annotations

import os
import sys

from ..symbolic import SpecError

_VARIABLE = "METATENSOR_LOG"


def debug(module: str, message: str, *args: object) -> None:
    """Log `message % args` at the debug level, with the logger that is named after `module`."""
    # A program that has not imported `logging` has no handlers. Another thread may be halfway through the import.
    logging = sys.modules.get("logging")
    if logging is None or not hasattr(logging, "getLogger"):
        return
    logger = logging.getLogger(module)
    if is_requested():
        # A script's own `dictConfig` disables the loggers that it does not name.
        logger.disabled = False
    if logger.isEnabledFor(logging.DEBUG):
        # A handler may keep the record, which must not keep a trace's objects alive.
        logger.debug(message % args, stacklevel=2)


def is_requested() -> bool:
    """Whether the environment asks for debug messages."""
    return os.environ.get(_VARIABLE, "").lower() == "debug"


def require_valid_request() -> None:
    """Raise `SpecError` if the environment asks for anything else. An import must not, or commands would crash."""
    if (value := os.environ.get(_VARIABLE)) and not is_requested():
        raise SpecError(f"{_VARIABLE} must be `debug` or empty, not {value!r}")


def print_if_requested() -> None:
    """Send the package's messages to standard error, and to no other handler, if the environment asks for them."""
    if not is_requested():
        return
    import logging

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(name)s: %(message)s"))
    logger = logging.getLogger("metatensor")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.DEBUG)
