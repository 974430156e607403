"""A sweep over a range of seeds: `python -m tests.random_programs 0 500`."""

import json
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import click

from .generator import generate
from .oracle import Grade, grade
from .shrinking import shrink

MOST_UNDECIDED = 0.05


@click.command()
@click.argument("start", type=int, default=0)
@click.argument("stop", type=int, default=1000)
@click.option("--seed", "seeds", type=int, multiple=True, help="Only these seeds, in place of the range.")
@click.option("--shrink/--no-shrink", "shrinks", default=True, help="Cut down each program that is printed.")
@click.option("--undecided", is_flag=True, help="Print undecided programs too.")
@click.option("--results", type=click.File("a"), help="Add a line of JSON to this file as each program is graded.")
def main(start, stop, seeds, shrinks, undecided, results):
    """Compare the programs of the seeds from START up to STOP with eager PyTorch.

    Exits with 1 on a wrong answer or a crash, or if more than 5% of those without a trap for an induction are
    undecided. The programs from seed 3,000,000 on have loops over a size.
    """
    warnings.simplefilter("ignore")
    grades, kinds, started = Counter(), {}, time.process_time()
    without_trap = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds or range(start, stop):
            program = generate(seed)
            outcome = grade(program, Path(folder))
            grades[outcome.grade] += 1
            without_trap[outcome.grade] += not program.has_trap
            if results is not None:
                row = dict(seed=seed, grade=outcome.grade.name.lower(), kind=outcome.kind, detail=outcome.detail)
                print(json.dumps(row), file=results, flush=True)
            if outcome.grade is not Grade.RIGHT:
                kinds.setdefault((outcome.grade, outcome.kind), []).append(seed)
            if outcome.grade > Grade.UNDECIDED or (undecided and outcome.grade is Grade.UNDECIDED):
                if shrinks:
                    program, outcome = shrink(program, outcome, Path(folder))
                print(f"{outcome.grade.name}: {outcome.kind}\n{outcome.detail}\n{program.source}", flush=True)
    for (worst, kind), found in sorted(kinds.items()):
        print(f"{len(found):5} {worst.name.lower()}: {kind} (seeds {', '.join(map(str, found[:12]))})")
    counts = ", ".join(f"{grades[each]} {each.name.lower()}" for each in Grade)
    print(f"{grades.total()} programs in {time.process_time() - started:.0f} s of CPU: {counts}")
    if without_trap.total() < grades.total():
        print(f"{without_trap.total()} have no trap, and {without_trap[Grade.UNDECIDED]} of those are undecided")
    is_too_vague = without_trap[Grade.UNDECIDED] > MOST_UNDECIDED * without_trap.total()
    sys.exit(1 if grades[Grade.WRONG] or grades[Grade.CRASH] or is_too_vague else 0)


if __name__ == "__main__":
    main()
