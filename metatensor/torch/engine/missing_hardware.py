"""Recognising errors that arise only because there is no GPU, no driver, or no memory behind a tensor."""

from __future__ import annotations

from ...symbolic import MetaTensorError, UndecidedError
from ...torch_messages import Message
from ...tracing.blame import error_chain, undecided_because

_REASONS = {
    **dict.fromkeys([Message.NEEDS_GPU, Message.NEEDS_DRIVER], "this code needs a real GPU"),
    Message.MOVES_REAL_TENSOR_TO_GPU: (
        "a real tensor cannot move to a modelled GPU; pass it or its module as an argument"
    ),
    Message.READS_MEMORY: "this code reads a tensor's memory, and a trace has none",
}


def missing_hardware(error: Exception) -> UndecidedError | None:
    """Return the error to report if this one, or one that it was raised in place of, asks for real hardware."""
    for suspect in error_chain(error):
        for message, reason in _REASONS.items():
            if not isinstance(suspect, MetaTensorError) and message.search(suspect):
                return undecided_because(reason, suspect)
    return None
