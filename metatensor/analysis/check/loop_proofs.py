"""Judging a model once more with general rounds, where ordinary traces leave a loop over a size open."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...runtime import log
from ...tracing.loops.assumptions import NotProvedError
from ..paths.explorer import Path, PathExplorer, error_location
from ..paths.induction import InductiveExplorer, PinLeftError, longer_working_path, pinned_counts, pins_a_size
from ..paths.search import Exploration
from .general_path import most_general
from .verdict import Verdict


def by_induction(
    explorer: PathExplorer, explored: Exploration, judge: Callable[[PathExplorer], Verdict]
) -> Verdict | None:
    """The verdict with loops proved. If there is none, the gaps of `explored` say why."""
    has_size_loop = any(gap.pinned for gap in explored.gaps) and any(map(pins_a_size, explored.paths))
    counted = {pin.place for path in explored.paths for pin in pinned_counts(path)}
    if not explorer.traces_python or not (has_size_loop or counted):
        return None
    cause = ""
    # If a count's loop has no proof, the count may stay pinned while the loops over sizes get theirs.
    for follows_values in (True, False) if has_size_loop and counted else (True,):
        inductive = InductiveExplorer(explorer, explored.paths[0].graph.size_names, follows_values)
        try:
            verdict = judge(inductive)
            _require_no_new_limit(verdict, explored)
        except NotProvedError as error:
            log.debug(__name__, "no induction: %s", error)
            if not isinstance(error, PinLeftError):
                where = f" at {error.place.position}" if error.place and error.place.position else ""
                cause = f"; no induction, since{where} {error.reason}"
            continue
        verdict.inductive_explorer = inductive
        verdict.unabridged = _unabridged(explorer, explored.paths, verdict.main)
        return verdict
    explored.gaps[:] = [
        replace(gap, reason=gap.reason + cause) if gap.pinned or gap.place in counted else gap for gap in explored.gaps
    ]
    return None


def require_no_pin_left(explored: Exploration) -> None:
    """Refuse an exploration with general rounds that needs samples all the same."""
    if gap := next((gap for gap in explored.gaps if gap.pinned), None):
        raise PinLeftError(gap.reason, place=gap.place)


def _require_no_new_limit(verdict: Verdict, ordinary: Exploration) -> None:
    """Refuse a verdict with code that could not be followed, unless that was so without general rounds too."""
    known = {error_location(path.error).position for path in ordinary.paths if path.error and path.is_undecided}
    for path in verdict.paths:
        if path.error and path.is_undecided and (place := error_location(path.error)).position not in known:
            raise NotProvedError(getattr(path.error, "reason", str(path.error)), place=place)


def _unabridged(explorer: PathExplorer, ordinary: list[Path], main: Path) -> list[Path]:
    """The ordinary paths, from the most general. The few lengths that they have may all be too short to work."""
    if main.error is None and all(path.error is not None for path in ordinary):
        ordinary = [*ordinary, *filter(None, [longer_working_path(explorer, ordinary)])]
    return [most_general(ordinary), *ordinary]
