"""`make conformance`: print how often we agree with eager, and each miss."""

import argparse
import re
import warnings
from collections import Counter

import torch

from . import samples, suites
from .misses import known_misses
from .rows import all_rows


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    parser.add_argument("--ops", help="a regular expression that matches whole names of op_db entries")
    parser.add_argument("--rows", help="only our own rows of these families, comma-separated")
    parser.add_argument("--suites", default=",".join(suites.SUITES))
    parser.add_argument("--dtypes", help="comma-separated; the default is every supported one")
    parser.add_argument("--limit", type=int, help="samples for each operator and dtype")
    parser.add_argument("--show", type=int, default=1, help="misses to print for each operator and suite")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dtypes = options.dtypes and [getattr(torch, name) for name in options.dtypes.split(",")]
    reasons, tried, agreed = known_misses(), Counter(), Counter()

    def report(name, suite, comparisons):
        outcomes = [
            (case, outcome) for compare, case in comparisons if (outcome := compare(case)) is not None
        ]
        misses = [(case, outcome) for case, outcome in outcomes if outcome]
        tried[suite] += len(outcomes)
        agreed[suite] += len(outcomes) - len(misses)
        if misses:
            print(
                f"{suite} {name}: {len(misses)}/{len(outcomes)} missed; {reasons.get((name, suite), 'NO REASON')}"
            )
        for case, outcome in misses[: 0 if (name, suite) in reasons else options.show]:
            print(f"    {str(case)[:240]}\n      {outcome}", flush=True)

    for suite in options.suites.split(","):
        if not options.rows:
            for info in samples.operator_infos():
                if re.fullmatch(options.ops or ".*", samples.name_of(info)):
                    report(
                        samples.name_of(info), suite, suites.comparisons(suite, info, dtypes, options.limit)
                    )
        if options.rows or not options.ops:
            for case in all_rows(options.rows and options.rows.split(",")):
                report(case.name, suite, suites.row_comparisons(suite, case))
    for suite, count in tried.items():
        print(f"{suite:10} {agreed[suite]:7}/{count:<7} {agreed[suite] / max(count, 1):.2%}")


if __name__ == "__main__":
    main()
