"""Turning a dry run's result into its report and exit status. This runs in the script's process."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ..dry_run.answers import Ending, ScriptAnswer
from ..symbolic import UndecidedError
from .outcomes import FAULT, FINE, UNDECIDED, WRONG_CALL, outcome_of

if TYPE_CHECKING:
    from ..dry_run.findings.result import ScriptResult

# The status with which argparse, click and the like refuse a script's arguments.
_USAGE_ERROR = 2


class Forms(NamedTuple):
    """The forms in which the user wants the answer."""

    as_json: bool
    page: bool = False
    snapshot: bool = False
    verbose: bool = False


def render(forms: Forms, result: ScriptResult | Exception) -> ScriptAnswer:
    """Make a run's report and exit status. `result` is an exception where adding up has failed."""
    from ..tracing.blame import internal_errors_as_ours

    as_json = forms.as_json
    try:
        with internal_errors_as_ours():
            if isinstance(result, ModuleNotFoundError):
                return answer_of_error(as_json, result)
            if isinstance(result, Exception):
                raise result
            return _with_files(_answer_of_result(as_json, result, forms.verbose), result, forms)
    except Exception as error:
        return answer_of_error(as_json, error)


def _with_files(answer: ScriptAnswer, result: ScriptResult, forms: Forms) -> ScriptAnswer:
    """Add what `--html` and `--snapshot` write, and the time of a step."""
    from ..analysis.memory.snapshots import snapshot_of
    from ..report.scripts import script_page

    if result.measured is None:
        return answer
    at = result.measured.at
    if forms.page:
        report = _answer_of_result(False, result, verbose=True)
        answer = replace(answer, headline=report.headline, page=script_page(result, str(report.shown)))
    if forms.snapshot and at.overheads:
        answer = replace(answer, snapshot=snapshot_of(at, result.expandable_segments))
    return replace(answer, seconds=at.seconds if result.steps and result.error is None else None)


def answer_of_error(as_json: bool, error: Exception) -> ScriptAnswer:
    outcome = outcome_of(error)
    shown = outcome.data() if as_json else outcome.text()
    return ScriptAnswer(shown, outcome.status, is_error=True, headline=outcome.text().partition("\n")[0])


def _answer_of_result(as_json: bool, result: ScriptResult, verbose: bool) -> ScriptAnswer:
    from ..report import scripts

    demand = None if result.measured is None else result.measured.demand
    if isinstance(result.error, UndecidedError) and demand is not None and not demand.fits:
        # A real run would not have got that far.
        result = replace(result, error=None, warnings=[f"What follows is undecided: {result.error}", *result.warnings])
    if result.error is not None:
        failed = answer_of_error(as_json, result.error)
        shown: Any = failed.shown
        shown = (scripts.failure_data if as_json else scripts.failure_text)(result, shown)
        return replace(failed, shown=shown, status=WRONG_CALL if _is_wrong_call(result.error) else failed.status)
    headline, shown = ("", scripts.script_data(result)) if as_json else scripts.script_text(result, verbose)
    answer = ScriptAnswer(shown, FINE, headline=headline, unseen=scripts.unseen_texts(result), demand=demand)
    if demand is not None and not demand.fits:
        return replace(answer, status=FAULT)
    if result.ending is Ending.LIMIT:
        return replace(answer, status=UNDECIDED, demand=None, is_cut_off=True)
    return answer


def _is_wrong_call(error: Exception) -> bool:
    """Whether the script refused its arguments, or a library says that this machine lacks a package."""
    from ..dry_run.findings.faults import ScriptExitError

    if isinstance(error, ScriptExitError):
        return error.code == _USAGE_ERROR
    return isinstance(error, ImportError) and error.name is None
