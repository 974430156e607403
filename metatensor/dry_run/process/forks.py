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
from typing import TYPE_CHECKING, NoReturn

from ...symbolic import UndecidedError
from ..isolation import Isolation
from ..messages import BAD_WRITES, NEEDS_COPIES, Render, read_answer, write_answer
from ..request import PLACEHOLDER, Answer, RanksRun, ScriptRequest, Search

if TYPE_CHECKING:
    from ..findings.result import ScriptResult
    from ..ranks.history import History
    from ..run import ScriptRun


def leave(file: Path, answer: Answer | Search) -> NoReturn:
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

    def try_value(self, value: int) -> Answer:
        """One try of `--fit`."""
        print(f"dry-run: trying {value}", file=sys.stderr)
        self._isolation.scratch.withheld.clear()
        return self.run_ranks([argument.replace(PLACEHOLDER, str(value)) for argument in self._request.arguments])

    def run_ranks(self, arguments: Sequence[str]) -> Answer:
        """Run the first, second and last rank, and each stage. The answer is an error, or else the fullest rank's."""
        shown, first = self._run_rank(arguments, 0, [])
        if first is None or first.processes == 1 or (first.rank_in_group is None and not first.spawns):
            return shown
        fullest, histories, numbers, questions = first, [first], [0], []
        for rank in sorted({1, first.processes - 1, *first.stages} & {*range(1, first.processes)}):
            if shown.is_error or shown.is_cut_off or (self._request.fit and shown.status):
                break
            print(f"dry-run: rank {rank}", file=sys.stderr)
            answer, history = self._run_rank(arguments, rank, histories)
            numbers.append(rank)
            if history is None:
                questions.append(f"rank {rank}, as its process ended without an answer")
                continue
            histories.append(history)
            questions += history.open_questions
            if answer.is_error or (history.fullness > fullest.fullness and not answer.is_cut_off):
                shown, fullest = answer, history
        return replace(shown, ranks=RanksRun(first.processes, numbers, fullest.rank, questions))

    def _run_rank(self, arguments: Sequence[str], rank: int, earlier: list[History]) -> tuple[Answer, History | None]:
        scratch = self._isolation.scratch
        self._count += 1
        file = scratch.answer.with_name(f"answer{self._count}")
        history_file = file.with_suffix(".history")
        if (child := os.fork()) == 0:
            # The parent never writes, so its own copy is fresh for the first.
            if self._count > 1:
                self._isolation.files.start_afresh()
            self._run.execute(arguments, partial(self._deliver, file, history_file), rank, earlier)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status in (NEEDS_COPIES, *BAD_WRITES) and self._isolation.large_files.has_spared_any:
            os._exit(NEEDS_COPIES)
        try:
            answer = read_answer(self._request, scratch, file, status)
        except UndecidedError as error:
            return self._render(error), None
        assert isinstance(answer, Answer)
        return answer, pickle.loads(history_file.read_bytes()) if history_file.exists() else None

    def _deliver(self, file: Path, history_file: Path, result: ScriptResult | Exception) -> NoReturn:
        if not isinstance(result, Exception):
            with suppress(OSError):
                history_file.write_bytes(pickle.dumps(result.history))
        leave(file, self._render(result))
