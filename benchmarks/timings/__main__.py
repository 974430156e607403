"""Compare modelled step times with times that others measured on real GPUs and published.

python -m benchmarks.timings [--group tuning|held-out|all] [--sources] [--fit] [NAME ...]

It exits with 1 unless, in each group, the median error is under 12% and 90% of the rows are within 30%.
"""

import argparse
import statistics
import sys

from ..published.figures import GROUPS
from .timings import load_timings

MEDIAN, FAR, SHARE = 0.12, 0.3, 0.9
_ROW = "{:<84} {:<11} {:>12} {:>9} {:>7}"


def compare(timing, with_source):
    """Print the row, and return our relative error."""
    seconds = timing.breakdown().seconds
    error = seconds / timing.seconds - 1
    times = f"{timing.seconds * 1e3:,.2f}", f"{seconds * 1e3:,.2f}"
    print(_ROW.format(timing.name, timing.card.removesuffix(".toml"), *times, f"{error:+.1%}"), flush=True)
    if with_source:
        print(f"    {timing.source}")
    return error


def summarise(label, errors):
    """Print the figures of some rows, and return whether they meet the aim."""
    median, near = statistics.median(map(abs, errors)), sum(abs(each) <= FAR for each in errors)
    print(
        f"{label}: median error {median:.1%}; {near} of {len(errors)} within {FAR:.0%} ({near / len(errors):.0%});"
        f" from {min(errors):+.1%} to {max(errors):+.1%}"
    )
    return median < MEDIAN and near >= SHARE * len(errors)


def print_fitted(timings):
    from .fitting import fit

    architectures, kernels = fit(timings, [each.breakdown() for each in timings])
    for name, constants in [*architectures.items(), ("kernels", kernels)]:
        print(f"{name}: {', '.join(f'{field}={value:.3g}' for field, value in constants._asdict().items())}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only rows whose name contains one of these")
    parser.add_argument("--group", choices=(*GROUPS, "all"), default="all")
    parser.add_argument("--sources", action="store_true", help="print where each time is from")
    parser.add_argument("--fit", action="store_true", help="fit the constants to the tuning rows, and print them")
    options = parser.parse_args(arguments)
    wanted = "tuning" if options.fit else options.group
    timings = [
        each
        for each in load_timings()
        if wanted in (each.group, "all") and any(name in each.name for name in options.names or [""])
    ]
    if not timings:
        parser.error("no row has that name and group")
    if options.fit:
        print_fitted(timings)
        return 0
    is_met = True
    for group in GROUPS:
        if members := [each for each in timings if each.group == group]:
            print(_ROW.format(group.upper(), "card", "published ms", "our ms", "error"))
            errors = [compare(each, options.sources) for each in members]
            is_met &= summarise(group, errors)
            for label, is_whole in ("single layers", False), ("whole models", True):
                if part := [error for each, error in zip(members, errors) if each.is_whole_model == is_whole]:
                    summarise(f"  {label}", part)
            print()
    print(
        f"The aim of a median under {MEDIAN:.0%} and {SHARE:.0%} within {FAR:.0%} is {'met' if is_met else 'missed'}."
    )
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
