"""Compare estimates with the peaks and step times of compiled runs that others published.

python -m benchmarks.compiled_runs [--records FOLDER] [--nanochat FOLDER] [--rows FILE] [--group GROUP] [NAME ...]

It exits with 1 unless, in each group, the median error is under 5% for the peak and 15% for the time.
"""

import argparse
import importlib
import json
import math
import statistics
import sys
from pathlib import Path

import metatensor as mt

from ..published.estimates import COUNTERS
from ..published.figures import GROUPS
from .dry_runs import DRY_RUNS
from .runs import Estimate, load_runs

AIMS = {"peak": 0.05, "time": 0.15}
_ROW = "{:<34} {:>13} {:>8} {:>7} {:>13} {:>8} {:>7}  {}"


def estimate(run, folders):
    if run.needs:
        return DRY_RUNS[run.needs](run, folders[run.needs])
    module, _, name = run.function.partition(".")
    with mt.gpu(run.card_name):
        at = getattr(importlib.import_module(f"{__package__}.{module}"), name)(**run.arguments)
        return Estimate(COUNTERS[run.counter](at), at.seconds, at.left_eager or "")


def saved_rows(file):
    """The estimates in a file of JSON lines, by name. A later line replaces an earlier one."""
    lines = file.read_text("utf-8").splitlines() if file and file.exists() else []
    return {name: Estimate(*row) for name, *row in map(json.loads, lines)}


def errors_of(run, ours):
    """By the keys of `AIMS`, for the figures that the source gives. A run with no estimate is the furthest miss."""
    pairs = {"peak": (run.nbytes, ours.nbytes), "time": (run.seconds, ours.seconds)}
    return {key: own / theirs - 1 if own else math.inf for key, (theirs, own) in pairs.items() if theirs}


def print_row(run, ours):
    errors, cells = errors_of(run, ours), []
    for key, figures, unit in ("peak", (run.nbytes, ours.nbytes), 2**20), ("time", (run.seconds, ours.seconds), 1e-3):
        cells += [f"{figure / unit:,.0f}" if figure else "none" for figure in figures]
        cells.append(f"{errors[key]:+.1%}" if math.isfinite(errors.get(key, math.inf)) else "")
    print(_ROW.format(run.name, *cells, ours.remark).rstrip(), flush=True)


def summarise(errors_by_run):
    """Print the medians of a group, and return whether they meet the aims."""
    is_met = True
    for key, aim in AIMS.items():
        if errors := [errors[key] for errors in errors_by_run if key in errors]:
            median, near = statistics.median(map(abs, errors)), sum(abs(error) < aim for error in errors)
            print(
                f"{key}: median error {median:.1%}; {near} of {len(errors)} within {aim:.0%};"
                f" from {min(errors):+.1%} to {max(errors):+.1%}"
            )
            is_met &= median < aim
    return is_met


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only runs whose name contains one of these")
    parser.add_argument("--records", type=Path, help="modded-nanogpt's folder of that name, whose scripts are then run")
    parser.add_argument("--nanochat", type=Path, help="a checkout of nanochat at 348fbb3, whose model is then run")
    parser.add_argument("--rows", type=Path, help="save each estimate in this file, and reuse those that it has")
    parser.add_argument("--group", choices=(*GROUPS, "all"), default="all")
    parser.add_argument("--sources", action="store_true", help="print where each figure is from")
    options = parser.parse_args(arguments)
    if options.records and not (options.records / "track_1_short").is_dir():
        parser.error(f"{options.records} is not the folder `records` of modded-nanogpt")
    if options.nanochat and not (options.nanochat / "nanochat" / "gpt.py").is_file():
        parser.error(f"{options.nanochat} is not a checkout of nanochat")
    folders = {name: getattr(options, name) for name in DRY_RUNS}
    saved = saved_rows(options.rows)
    runs = [
        run
        for run in load_runs()
        if options.group in (run.group, "all") and any(name in run.name for name in options.names or [""])
    ]
    ready = [run for run in runs if run.function or folders[run.needs] or run.name in saved]
    if not ready:
        parser.error("those runs need --records or --nanochat" if runs else "no run has that name and group")
    is_met = True
    for group in GROUPS:
        if members := [run for run in ready if run.group == group]:
            print(_ROW.format(group.upper(), "published MiB", "ours", "error", "published ms", "ours", "error", ""))
            for run in members:
                if run.name not in saved:
                    saved[run.name] = estimate(run, folders)
                    if options.rows:
                        with options.rows.open("a", encoding="utf-8") as file:
                            print(json.dumps([run.name, *saved[run.name]]), file=file)
                print_row(run, saved[run.name])
                if options.sources:
                    print(f"    {run.source}")
            is_met &= summarise([errors_of(run, saved[run.name]) for run in members])
            print()
    if len(ready) < len(runs):
        print(f"{len(runs) - len(ready)} runs were left out, since they need --records or --nanochat.")
    print(f"The aims of {AIMS['peak']:.0%} and {AIMS['time']:.0%} are {'met' if is_met else 'missed'}.")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
