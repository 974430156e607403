"""What one rank's run says about the whole job, given the ranks before it."""

from __future__ import annotations

import os

from ...runtime.errors import UnsupportedOpError, summary_of
from ...runtime.locations import SourceLocation
from ...symbolic import UndecidedError
from ...tracing.blame import undecided_because
from .comparison import disagreements, exchange_different_values
from .exchange import Exchange
from .history import History
from .messages import mismatched_messages

_LACKS_DATA = "it failed without values that another rank would have sent"


def judge_rank(exchange: Exchange, error: Exception | None) -> tuple[Exception | None, list[SourceLocation]]:
    """Return the error that the job ends with, and the lines of a hang. What stays open goes to the rank's history.

    `error` is what this rank's own run has ended with.
    """
    history, earlier = exchange.history, exchange.earlier
    history.totals = exchange.exact_totals()
    if error is not None and history.has_guessed and not isinstance(error, UndecidedError):
        return undecided_because("it failed with a guess of what a later stage of its pipeline sends", error), []
    if not earlier:
        if error is not None and exchange.lacks_data and not isinstance(error, UndecidedError):
            return undecided_because(_LACKS_DATA, error), []
        if isinstance(error, FileNotFoundError) and _lies_beside_own_files(error.filename, history):
            return undecided_because("rank 0 reads a file that another rank may write, and runs first", error), []
        return error, []
    if any(other.rank_in_group == history.rank_in_group is not None for other in earlier):
        history.open_questions.append(f"rank {history.rank}, as the script gives it the number of an earlier one")
        return None, []
    comparisons = mismatched_messages, disagreements
    found = [disagreement for other in earlier for compare in comparisons for disagreement in compare(other, history)]
    if (fault := next((disagreement for disagreement in found if disagreement.doubt is None), None)) is not None:
        return fault.error(), [fault.place]
    history.open_questions += [disagreement.question() for disagreement in found[:1]]
    if error is not None and (reason := _our_part_in(error, exchange)) is not None:
        history.open_questions.append(f"the rest of rank {history.rank}, as {reason}")
        return None, []
    return error, []


def _lies_beside_own_files(path: object, history: History) -> bool:
    """Whether a file is in a folder that this rank has written to before a collective, as each does with its part."""
    folders = {os.path.dirname(file.path) for files in history.written.values() for file in files if file.contents}
    return isinstance(path, str | os.PathLike) and os.path.dirname(os.path.realpath(path)) in folders


def _our_part_in(error: Exception, exchange: Exchange) -> str | None:
    """Why a later rank's error may come from running the ranks one after another."""
    summary = summary_of(error)
    if isinstance(error, UndecidedError | UnsupportedOpError):
        return str(error).partition("\n")[0]
    if exchange.lacks_data:
        return f"{_LACKS_DATA} ({summary})"
    if isinstance(error, OSError | EOFError):
        return f"it failed on a file or a connection, which it does not share with the others here ({summary})"
    has_own_values = any(exchange_different_values(other, exchange.history) for other in exchange.earlier)
    if has_own_values and not isinstance(error, NameError):
        return f"it failed with its own values in the place of all ranks' ({summary})"
    return None
