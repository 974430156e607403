"""`make conformance`: print how often we agree with eager, beside FakeTensorMode, and each miss."""

import argparse
import multiprocessing
import re
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, groupby

import torch

from . import modules, rival, samples, suites
from .misses import known_misses
from .rows import all_rows


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    parser.add_argument("--ops", default=".*", help="a regular expression that matches whole names")
    parser.add_argument("--suites", default=",".join([*suites.SUITES, "modules"]))
    parser.add_argument("--dtypes", help="comma-separated; the default is every supported one")
    parser.add_argument("--limit", type=int, help="samples for each operator and dtype")
    parser.add_argument("--show", type=int, default=1, help="misses to print for each operator and suite")
    parser.add_argument("--compare", action="store_true", help="also run FakeTensorMode")
    parser.add_argument("--jobs", type=int, default=1)
    return parser.parse_args()


def subjects(suite, options):
    """Names, each with a function that gives its comparisons."""
    dtypes = options.dtypes and [getattr(torch, name) for name in options.dtypes.split(",")]
    if suite == "modules":
        return [
            (info.name, lambda info=info: modules.comparisons(info, options.limit)) for info in modules.module_infos()
        ]
    sampled = [
        (samples.name_of(info), lambda info=info: suites.comparisons(suite, info, dtypes, options.limit))
        for info in samples.operator_infos()
    ]
    return sampled + [(case.name, lambda case=case: suites.row_comparisons(suite, case)) for case in all_rows()]


def run_task(position):
    suite, name, comparisons = TASKS[position]
    counts, misses = Counter(), []
    for compare, case in comparisons():
        outcome = compare(case)
        if outcome is not None:
            counts.update(tried=1, agreed=not outcome)
            misses += [f"    {str(case)[:240]}\n      {outcome}"] * bool(outcome)
            if OPTIONS.compare and suite in rival.SUITES:
                counts.update(rival=rival.agrees(compare, case))
    return suite, name, counts, misses


def run_apart(positions):
    """In a process of its own, since some of eager's kernels crash on what they do not check."""
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return list(pool.map(run_task, positions))
    except BrokenProcessPool:
        if len(positions) > 1:
            return [result for position in positions for result in run_apart([position])]
        return [(*TASKS[positions[0]][:2], Counter(tried=1), ["    the process crashed"])]


def main():
    reasons, totals, whole, unexplained = known_misses(), {}, {}, 0
    with ProcessPoolExecutor(OPTIONS.jobs, multiprocessing.get_context("fork")) as pool:
        by_name = [list(group) for _, group in groupby(range(len(TASKS)), lambda position: TASKS[position][1])]
        for suite, name, counts, misses in chain.from_iterable(pool.map(run_apart, by_name)):
            totals.setdefault(suite, Counter()).update(counts)
            whole.setdefault(suite, Counter()).update(tried=int(bool(counts)), agreed=int(bool(counts) and not misses))
            if misses:
                reason = reasons.get((name, suite))
                unexplained += reason is None
                print(
                    f"{suite} {name}: {len(misses)}/{counts['tried']}; {reason or 'NO REASON'}",
                    *misses[: 0 if reason else OPTIONS.show],
                    sep="\n",
                    flush=True,
                )
    print(f"\n{'suite':10} {'samples':>8} {'we agree':>9} {'FakeTensorMode':>15} {'operators without a miss':>25}")
    for suite, counts in totals.items():
        tried = max(counts["tried"], 1)
        theirs = f"{counts['rival'] / tried:.2%}" if "rival" in counts else ""
        print(
            f"{suite:10} {counts['tried']:8} {counts['agreed'] / tried:9.2%} {theirs:>15} "
            f"{whole[suite]['agreed']:20}/{whole[suite]['tried']}"
        )
    return bool(unexplained)


warnings.simplefilter("ignore")
torch.set_num_threads(1)
OPTIONS = parse_options()
TASKS = [
    (suite, *each)
    for suite in OPTIONS.suites.split(",")
    for each in subjects(suite, OPTIONS)
    if re.fullmatch(OPTIONS.ops, each[0])
]
TASKS.sort(key=lambda task: task[1])
sys.exit(main())
