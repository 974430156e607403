"""`Program.map` on random programs: `python -m tests.random_programs.chunks 0 500`.

Eager alone says which programs are independent: those whose results for pieces of the rows, joined or combined, are
their results for all rows. It misses some, such as `x / len(x)`, and what `map` gives for those must be right too.
"""

import copy
import gc
import pickle
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import click
import dask
import numpy as np
import torch

import metatensor as mt
from metatensor.runtime.errors import InternalError
from metatensor.symbolic import MetaTensorError

from .generator import generate
from .oracle import same_values
from .program import tensors

SIZES = dict(b=11, n=6, m=4)
# Where the rows are cut, for each draw of inputs. Several of both make an agreement by chance unlikely.
CUTS = [5], [1, 4], [2, 9], [3, 6, 10], [7, 8], [4, 6]
LEAST_ACCEPTED = 0.9


@dataclass(frozen=True)
class Outcome:
    """`answer` is "equal", "refused", "wrong" or "crash"."""

    source: str
    is_independent: bool
    answer: str
    detail: str = ""


class Subject:
    """A program, and eager's view of it."""

    def __init__(self, program, folder):
        self.program = program
        torch.manual_seed(program.seed)
        self.model = program.load(folder)()
        self.arrays = program.arrays(SIZES, 0)
        self.expected = self.eager(self.arrays)
        self.is_independent = self.expected is not None and all(map(self._agrees_in_pieces, range(len(CUTS))))

    def eager(self, arrays):
        """None if it fails."""
        try:
            result = copy.deepcopy(self.model)(*tensors(arrays))
        except Exception:
            return None
        return [each.detach().numpy() if torch.is_tensor(each) else np.asarray(each) for each in result]

    def _agrees_in_pieces(self, draw):
        arrays = self.program.arrays(SIZES, draw, is_ordinary=draw < len(CUTS) - 2)
        if (whole := self.eager(arrays)) is None:
            return True
        has_rows = [shape[0] == "b" for shape in self.program.shapes.values()]
        groups = np.split(np.arange(SIZES["b"]), CUTS[draw])
        pieces = [self.eager([each[rows] if cut else each for each, cut in zip(arrays, has_rows)]) for rows in groups]
        if any(each is None or len(each) != len(whole) for each in pieces):
            return False
        shares = [len(rows) / SIZES["b"] for rows in groups]
        return all(
            any(same_values([each.astype(result.dtype)], [result]) for each in _assemblies(parts, shares))
            for result, *parts in zip(whole, *pieces)
        )

    def outcome(self):
        try:
            answer, detail = self._compare()
        except Exception as error:
            answer, detail = "crash", "".join(traceback.format_exception(error, limit=-6))
        return Outcome(self.program.source, self.is_independent, answer, detail)

    def _compare(self):
        stand_ins = [
            mt.empty(
                *[mt.Dim(size, example=SIZES[size]) if size in SIZES else size for size in shape],
                dtype=str(array.dtype),
            )
            for shape, array in zip(self.program.shapes.values(), self.arrays)
        ]
        try:
            traced = mt.trace(self.model, *stand_ins)
        except InternalError:
            raise
        except Exception as error:
            return "refused", f"the trace fails: {error}"
        try:
            # Three threads make chunks of 4, 4 and 3 rows.
            with dask.config.set(num_workers=3, scheduler="sync"):
                lazy = traced.map(*self.arrays, over="b")
                # A worker of a cluster gets the program pickled.
                result = dask.compute(*(pickle.loads(pickle.dumps(lazy)) if self.program.seed % 2 else lazy))
        except InternalError:
            raise
        except MetaTensorError as refusal:
            return "refused", str(refusal)
        if [np.shape(each) for each in lazy] != [np.shape(each) for each in result]:
            return "wrong", f"the lazy arrays have other shapes: {lazy}"
        if same_values(result, self.expected) or same_values(result, traced.run(*map(np.copy, self.arrays))):
            return "equal", ""
        return "wrong", f"{result}\n{self.expected}"[:1500]


def _assemblies(parts, shares):
    """Every way to make one result of the pieces' results."""
    if len({each.ndim for each in parts}) > 1:
        return
    if len({each.shape for each in parts}) == 1:
        stacked = np.stack(parts).astype("float64")
        if all(same_values([each], [parts[0]]) for each in parts):
            yield parts[0]
        elif parts[0].dtype.kind == "f":
            yield from (each.reduce(stacked) for each in (np.add, np.minimum, np.maximum, np.logaddexp))
            yield np.average(stacked, 0, shares)
    for axis in range(parts[0].ndim):
        if len({each.shape[:axis] + each.shape[axis + 1 :] for each in parts}) == 1:
            # An axis such as `[n*b]` has all the rows in turn, several times.
            for stretches in range(1, max(min(each.shape[axis] for each in parts), 1) + 1):
                if not any(each.shape[axis] % stretches for each in parts):
                    cut = [np.split(each, stretches, axis) for each in parts]
                    yield np.concatenate([piece for stretch in zip(*cut) for piece in stretch], axis)


def outcomes(seed, folder):
    """For the seed's program, for its longest beginning that is independent, and for that with one more statement.

    Few long programs are independent, and a single statement that mixes the rows is the easiest to overlook.
    """
    with warnings.catch_warnings(action="ignore"):
        program = generate(seed)
        if program.shapes["x"][0] != "b":
            return []
        subjects = []
        for length in range(len(program.statements), 0, -1):
            subjects.append(Subject(replace(program, statements=program.statements[:length]), folder))
            if subjects[-1].is_independent:
                break
        chosen = dict.fromkeys([subjects[0], *subjects[-2:]])
        return [each.outcome() for each in chosen if each.expected is not None]


@click.command()
@click.argument("start", type=int, default=0)
@click.argument("stop", type=int, default=500)
@click.option("--refused", is_flag=True, help="Print the independent programs that are refused too.")
def main(start, stop, refused):
    """Exits with 1 on a wrong answer or a crash, or if under 90% of the independent programs are accepted."""
    counts = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(start, stop):
            for each in outcomes(seed, Path(folder)):
                if not counts:
                    # All is imported by now. Tracing searches the heap at times, which is quicker without that.
                    gc.freeze()
                counts[each.is_independent, each.answer] += 1
                is_miss = each.is_independent and each.answer == "refused"
                if each.answer in ("wrong", "crash") or (refused and is_miss):
                    print(f"{each.answer.upper()}: {each.detail}\n{each.source}", flush=True)
    for (is_independent, answer), count in sorted(counts.items()):
        print(f"{count:5} {'independent' if is_independent else 'other'}: {answer}")
    is_too_shy = counts[True, "equal"] < LEAST_ACCEPTED * (counts[True, "equal"] + counts[True, "refused"])
    sys.exit(1 if is_too_shy or any(answer in ("wrong", "crash") for _, answer in counts) else 0)


if __name__ == "__main__":
    main()
