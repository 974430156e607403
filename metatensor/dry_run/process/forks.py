"""Runs of the script in forks that share the worker's imports: one for each rank, in each try of `--fit`."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from ...symbolic import UndecidedError
from ..answers import RanksRun, ScriptAnswer, Search
from ..isolation import Isolation
from ..messages import BAD_WRITES, NEEDS_COPIES, Render, read_answer, write_answer
from ..ranks.history import History, Objects, Turn
from ..request import PLACEHOLDER, ScriptRequest

if TYPE_CHECKING:
    from ..findings.result import ScriptResult
    from ..run import ScriptRun

# Each settles the input of at least one more stage.
_MOST_LAPS = 8


class _RankRun(NamedTuple):
    rank: int
    answer: ScriptAnswer
    # None if its process ended without an answer.
    history: History | None


def leave(file: Path, answer: ScriptAnswer | Search) -> NoReturn:
    """End the process at once. Its `atexit` functions could save, upload or wait."""
    with suppress(OSError):
        write_answer(file, answer)
    for stream in sys.stdout, sys.stderr:
        with suppress(Exception):
            stream.flush()
    os._exit(0 if file.exists() else 1)


class Forks:
    """Runs the script, each time with a fresh private copy of the files."""

    def __init__(self, run: ScriptRun, request: ScriptRequest, isolation: Isolation, render: Render) -> None:
        self._run, self._request, self._isolation, self._render = run, request, isolation, render
        self._count = 0

    def try_value(self, value: int) -> ScriptAnswer:
        """One try of `--fit`."""
        print(f"dry-run: trying {value}", file=sys.stderr)
        self._isolation.scratch.withheld.clear()
        return self.run_ranks([argument.replace(PLACEHOLDER, str(value)) for argument in self._request.arguments])

    def run_ranks(self, arguments: Sequence[str]) -> ScriptAnswer:
        """Run the first, second and last rank, and each stage. The answer is an error, or else the fullest rank's.

        A rank with several stages of a pipeline guesses what later ranks send it. All run again if a guess was wrong.
        """
        known: Objects = {}
        for _ in range(_MOST_LAPS):
            runs = self._run_lap(arguments, known)
            histories = [run.history for run in runs if run.history is not None]
            known = {route: sent for history in reversed(histories) for route, sent in history.sent_objects.items()}
            if not any(_must_run_again(run, known) for run in runs):
                return _answer_of(runs)
            print("dry-run: again, with the shapes that the stages have sent", file=sys.stderr)
        return self._render(UndecidedError(f"what the pipeline's stages send had not settled after {_MOST_LAPS} runs"))

    def _run_lap(self, arguments: Sequence[str], known: Objects) -> list[_RankRun]:
        runs = [self._run_rank(arguments, Turn(0, [], known))]
        first = runs[0].history
        if first is None or (first.rank_in_group is None and not first.spawns):
            return runs
        for rank in sorted({1, first.processes - 1, *first.stages} & {*range(1, first.processes)}):
            if any(map(self._settles_it, runs)):
                break
            print(f"dry-run: rank {rank}", file=sys.stderr)
            runs.append(self._run_rank(arguments, Turn(rank, [run.history for run in runs if run.history], known)))
        return runs

    def _settles_it(self, run: _RankRun) -> bool:
        """Whether later ranks need not be run."""
        if run.history is None:
            return False
        if run.answer.is_cut_off:
            return run.rank == 0
        has_failed = run.answer.is_error or (self._request.fit and run.answer.status != 0)
        return has_failed and not run.history.has_guessed

    def _run_rank(self, arguments: Sequence[str], turn: Turn) -> _RankRun:
        scratch = self._isolation.scratch
        self._count += 1
        file = scratch.answer.with_name(f"answer{self._count}")
        history_file = file.with_suffix(".history")
        if (child := os.fork()) == 0:
            # The parent never writes, so its own copy is fresh for the first.
            if self._count > 1:
                self._isolation.files.start_afresh()
            self._run.execute(arguments, partial(self._deliver, file, history_file), turn)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status in (NEEDS_COPIES, *BAD_WRITES) and self._isolation.large_files.has_spared_any:
            os._exit(NEEDS_COPIES)
        try:
            answer = read_answer(self._request, scratch, file, status)
        except UndecidedError as error:
            return _RankRun(turn.rank, self._render(error), None)
        assert isinstance(answer, ScriptAnswer)
        return _RankRun(turn.rank, answer, pickle.loads(history_file.read_bytes()) if history_file.exists() else None)

    def _deliver(self, file: Path, history_file: Path, result: ScriptResult | Exception) -> NoReturn:
        if not isinstance(result, Exception):
            with suppress(OSError):
                history_file.write_bytes(pickle.dumps(result.history))
        leave(file, self._render(result))


def _must_run_again(run: _RankRun, sent: Objects) -> bool:
    """Whether a rank was wrong about what it receives, or has failed on a guess that can now be replaced."""
    if run.history is None:
        return False
    foreseen = run.history.foreseen_objects
    if any(taken != real for route in foreseen for taken, real in zip(foreseen[route], sent.get(route, []))):
        return True
    is_all_known = all(len(sent.get(route, [])) >= len(foreseen[route]) for route in foreseen)
    return run.history.has_guessed and run.answer.is_error and is_all_known


def _answer_of(runs: list[_RankRun]) -> ScriptAnswer:
    first = runs[0].history
    if first is None or first.processes == 1 or (first.rank_in_group is None and not first.spawns):
        return runs[0].answer
    answered = [(run.answer, run.history) for run in runs if run.history is not None]
    failed = sorted((pair for pair in answered if pair[0].is_error), key=lambda pair: pair[1].has_guessed)
    whole = [answered[0], *[pair for pair in answered if not pair[0].is_cut_off]]
    answer, shown = failed[0] if failed else max(whole, key=lambda pair: pair[1].fullness)
    questions = [question for _, history in answered for question in history.open_questions]
    questions += [f"rank {run.rank}, as its process ended without an answer" for run in runs if run.history is None]
    peaks = {history.rank: history.peaks for _, history in answered}
    return replace(answer, ranks=RanksRun(first.processes, [run.rank for run in runs], shown.rank, questions, peaks))
