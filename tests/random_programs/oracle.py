"""Comparing what we say about a program with what eager PyTorch does, on a grid of sizes.

Values can decide whether eager works, so one failure proves little. An answer that a failure contradicts is wrong only
if eager also fails for many other inputs of the same sizes. One success is proof enough against "does not work".
"""

import copy
import itertools
import random
import sys
import traceback
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from enum import IntEnum
from functools import cache

import numpy as np
import torch

import metatensor as mt
from metatensor.analysis.paths.guards import broken_guard
from metatensor.api.program import outputs_of
from metatensor.runtime.errors import FailsAtSizesError, InternalError
from metatensor.symbolic import Kind, MetaTensorError, Substitution

from .program import tensors

ORDINARY_DRAWS, ALL_DRAWS = 12, 200
# `run` and `memory.at` may trace again for each point, so they get the first few.
POINTS_TO_RUN = 4
# This keeps the samples of an unproved loop few.
OPERATORS_WITH_LOOPS = 20_000
# Nested loops over the results of nested loops would fill the machine's memory in eager.
MOST_LINES = 200_000
HONEST_REFUSALS = mt.UndecidedError, mt.UnsupportedOpError, mt.SizeError


class Grade(IntEnum):
    """A program gets the worst grade of all the answers about it."""

    RIGHT = 0
    UNDECIDED = 1
    WRONG = 2
    CRASH = 3


@dataclass(frozen=True)
class Outcome:
    """`kind` is the same for programs that fall short in the same way."""

    grade: Grade
    kind: str = ""
    detail: str = ""


@dataclass(frozen=True)
class EagerRun:
    arrays: list
    result: list | None = None
    error: Exception | None = None
    # The bytes of the inputs, the weights and the local variables when `forward` returns.
    live_bytes: int = 0


def grid(program):
    """All sizes at 1, one random point with some at 1, and others. Each is a tuple, to serve as a key."""
    draw, names = random.Random(program.seed), program.size_names
    points = [[1] * len(names), [dict(b=2, n=6, m=4)[name] for name in names]]
    points.append([draw.choice([1, 1, 2, 3, 4]) for _ in names])
    points += [[draw.randint(2, 12) for _ in names] for _ in range(3)]
    points += [[1 if name == one else draw.randint(2, 8) for name in names] for one in names]
    points += [[draw.randint(2, 8) if name == one else 1 for name in names] for one in names]
    points.append([draw.randint(2, 4)] * len(names))
    if program.has_loops:
        # Past every trap, and past the sizes at which a trace is audited.
        points += [[draw.randint(70, 80) if name == one else draw.randint(2, 5) for name in names] for one in names]
    return list(dict.fromkeys(tuple(zip(names, each)) for each in points))


def grade(program, folder):
    """The worst that we do on this program."""
    with warnings.catch_warnings(), mt.limits(operators=OPERATORS_WITH_LOOPS) if program.has_loops else nullcontext():
        warnings.simplefilter("ignore")
        comparison = Comparison(program, folder)
        try:
            comparison.compare()
        except Exception as error:
            comparison.note_crash(error)
    return max(comparison.outcomes, key=lambda each: each.grade)


class TooLongError(Exception):
    """Eager is not run to its end at these sizes, so they tell nothing."""


class Comparison:
    def __init__(self, program, folder):
        self.program, self.folder, self.points = program, folder, grid(program)
        torch.manual_seed(program.seed)
        self.model = program.load(folder)()
        self.pristine = copy.deepcopy(self.model)
        self.eager = cache(self._eager)
        self.points = [point for point in self.points if not isinstance(self.eager(point, 0).error, TooLongError)]
        self.outcomes = [Outcome(Grade.RIGHT)]

    def compare(self):
        report = mt.check(self.model, *self.program.stand_ins())
        self.compare_verdict(report)
        for point in self.points:
            self.compare_holds(report, point)
            self.compare_shapes(report, point)
            self.compare_general_rounds(report, point)
        if report.program._graph.result is not None:
            self.compare_runs(report.all_paths())
        self.compare_memory()
        if not _same_state(self.model, self.pristine):
            self.note(Grade.WRONG, "the model was changed")

    def compare_verdict(self, report):
        for gap in report.undecided:
            is_ours = "metatensor itself failed" in gap.reason
            self.note(Grade.CRASH if is_ours else Grade.UNDECIDED, f"check: {gap.reason[:60]}", gap)
        for finding in report.errors:
            # The sizes that a finding names come first, but values may reach its line only at others.
            named = tuple((name, finding.sizes.get(name, 2)) for name in self.program.size_names)
            runs = (self.eager(point, draw) for point in [named, *self.points] for draw in range(ALL_DRAWS))
            if all(each.error is None for each in runs):
                self.note(Grade.WRONG, "a fault, but eager never fails", finding)
        if report.ok and any(report.holds(**dict(point)) for point in self.points):
            runs = (self.eager(point, draw) for draw in range(ORDINARY_DRAWS) for point in self.points)
            if all(each.error is not None for each in runs):
                self.note(
                    Grade.WRONG, "ok, but eager fails for all ordinary values", self.eager(self.points[1], 0).error
                )

    def compare_holds(self, report, point):
        holds, first = report.holds(**dict(point)), self.eager(point, 0)
        if holds is None and not report.errors and not self._values_decide(point):
            self.note(Grade.UNDECIDED, "holds is None", point)
        elif holds and all(self.eager(point, draw).error is not None for draw in range(ALL_DRAWS)):
            self.note(Grade.WRONG, "holds, but eager fails", point, first.error)
        elif holds is False and any(self.eager(point, draw).error is None for draw in (0, 1, ORDINARY_DRAWS)):
            self.note(Grade.WRONG, "does not hold, but eager works", point, report)

    def compare_shapes(self, report, point):
        """For each path that these sizes take whatever the values are."""
        eager, sizes = self.eager(point, 0), dict(point)
        if eager.error is not None or report.program._graph.result is None:
            return
        for path in report.all_paths().paths:
            # The first of `paths` stands for all of them, so its own conditions are asked.
            alone = report.program if path.alternatives else path
            if any(each.kind is Kind.VALUE for each in alone._graph.conditions) or not alone.holds(**sizes):
                continue
            self.compare_outputs(alone.outputs, point)

    def compare_general_rounds(self, report, point):
        """As `compare_shapes`, for the paths of a proof, which no program has."""
        for path in report._found.paths if report._found.unabridged and self.eager(point, 0).error is None else ():
            is_free_of_values = all(condition.kind is not Kind.VALUE for condition in path.graph.conditions)
            if path.error is None and is_free_of_values and broken_guard(path.graph, dict(point)) is None:
                self.compare_outputs(outputs_of(path.graph), point)

    def compare_outputs(self, outputs, point):
        ours = [[Substitution(dict(point))(size) for size in getattr(each, "shape", [each])] for each in outputs]
        theirs = [list(getattr(each, "shape", [each])) for each in self.eager(point, 0).result]
        if len(ours) != len(theirs) or not all(map(_same_shape, ours, theirs)):
            self.note(Grade.WRONG, "other shapes", point, ours, theirs)

    def compare_runs(self, live):
        live.save(self.folder / "saved.mtp")
        loaded = mt.load(self.folder / "saved.mtp")
        weights = {name: each.detach().numpy().copy() for name, each in self.pristine.named_parameters()}
        for point in self.points[:POINTS_TO_RUN]:
            self.compare_run("run", live, point, weights=None)
            self.compare_run("loaded run", loaded, point, weights=weights or None)

    def compare_run(self, name, program, point, weights):
        eager = self.eager(point, 0)
        try:
            result = program.run(*[each.copy() for each in eager.arrays], weights=weights)
        except InternalError:
            raise
        except MetaTensorError as refusal:
            if eager.error is None and "the model fails" in str(refusal):
                self.note(Grade.WRONG, f"{name} blames the model, but eager works", point, refusal)
            elif eager.error is None and name == "run":
                self.note(Grade.UNDECIDED, "run refuses", point, refusal)
            return
        if eager.error is not None:
            self.note(Grade.WRONG, f"{name} gives values, but eager fails", point, eager.error)
        elif not same_values(result, eager.result) and not self._is_ill_conditioned(eager):
            self.note(Grade.WRONG, f"{name} gives other values", point, result, eager.result)

    def compare_memory(self):
        working = [point for point in self.points if self.eager(point, 0).error is None]
        if not working:
            return
        memory = None
        for point in working[:POINTS_TO_RUN] + (working[POINTS_TO_RUN:][-2:] if self.program.has_loops else []):
            try:
                memory = memory or mt.estimate_memory(self.model, *self.program.stand_ins())
                peak = memory.at(**dict(point)).peak
            except InternalError:
                raise
            except Exception as refusal:
                # `estimate_memory` passes on what the model raises if it finds no path that works.
                if isinstance(refusal, HONEST_REFUSALS) and not isinstance(refusal, FailsAtSizesError):
                    self.note(Grade.UNDECIDED, f"memory: {str(refusal)[:40]}", point, refusal)
                else:
                    self.note(Grade.WRONG, "memory says that it does not work, but eager works", point, repr(refusal))
                continue
            if peak < (live := self.eager(point, 0).live_bytes):
                self.note(Grade.WRONG, "a peak below eager's live tensors", point, peak, live)
            if memory._graph.repeats:
                self.compare_formula(memory._model, point)

    def compare_formula(self, model, point):
        """The formula in a loop's length against a trace with all the rounds, which other tests compare with eager."""
        try:
            ours, in_full = model.peak_at(dict(point)).most, model.in_full.peak_at(dict(point)).most
        except HONEST_REFUSALS:
            return
        if ours != in_full:
            self.note(Grade.WRONG, "a formula that a trace of all rounds contradicts", point, ours, in_full)

    def note(self, grade, kind, *details):
        self.outcomes.append(Outcome(grade, kind, "\n".join(str(each)[:1200] for each in details)))

    def note_crash(self, error):
        cause = error.__cause__ if isinstance(error, InternalError) and error.__cause__ else error
        kind = f"{type(cause).__name__} in {traceback.extract_tb(cause.__traceback__)[-1].name}"
        self.note(Grade.CRASH, kind, *traceback.format_exception(cause, limit=-6, chain=False))

    def _eager(self, point, draw):
        return self._call(self.program.arrays(dict(point), draw, is_ordinary=draw < ORDINARY_DRAWS))

    def _call(self, arrays):
        model, inputs, live_bytes = copy.deepcopy(self.pristine), tensors(arrays), 0
        lines = itertools.count()

        def count_locals(frame, event, _):
            nonlocal live_bytes
            if frame.f_code is not model.forward.__code__:
                return None
            if next(lines) > MOST_LINES:
                raise TooLongError
            if event == "return":
                live_bytes = _bytes_of([*frame.f_locals.values(), *inputs, *model.parameters()])
            return count_locals

        earlier = sys.gettrace()
        sys.settrace(count_locals)
        try:
            result = model(*inputs)
        except Exception as error:
            return EagerRun(arrays, error=error)
        finally:
            sys.settrace(earlier)
        result = [each.detach().numpy() if torch.is_tensor(each) else each for each in result]
        return EagerRun(arrays, result, live_bytes=live_bytes)

    def _values_decide(self, point):
        """Whether eager works for some values at these sizes and fails for others, so that neither answer is true."""
        works = self.eager(point, 0).error is None
        return any((self.eager(point, draw).error is None) != works for draw in range(ALL_DRAWS))

    def _is_ill_conditioned(self, eager):
        """Whether eager itself gives other values for inputs that differ by no more than rounding."""
        noise = np.random.default_rng(0)
        for _ in range(8):
            nudged = [(each * noise.normal(1, 3e-7, each.shape)).astype(each.dtype) for each in eager.arrays[:-1]]
            other = self._call([*nudged, eager.arrays[-1]])
            if other.error is not None or not same_values(other.result, eager.result):
                return True
        return False


def _bytes_of(items):
    storages = [each.untyped_storage() for each in items if torch.is_tensor(each)]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def _same_shape(ours, theirs):
    """A size that values decide is still a formula, and is passed over."""
    return len(ours) == len(theirs) and all(not isinstance(own, int) or own == size for own, size in zip(ours, theirs))


def same_values(ours, theirs):
    if len(ours) != len(theirs):
        return False
    for own, other in zip(map(np.asarray, ours), map(np.asarray, theirs)):
        if own.shape != other.shape or own.dtype != other.dtype:
            return False
        scale = np.abs(other[np.isfinite(other)]).max(initial=1)
        if not np.allclose(own, other, rtol=1e-3, atol=1e-4 * scale, equal_nan=True):
            return False
    return True


def _same_state(model, pristine):
    def plain(module):
        return repr({name: each for name, each in vars(module).items() if not name.startswith("_")})

    weights = zip(model.state_dict().values(), pristine.state_dict().values(), strict=True)
    has_gradients = any(each.grad is not None for each in model.parameters())
    return plain(model) == plain(pristine) and all(torch.equal(*pair) for pair in weights) and not has_gradients
