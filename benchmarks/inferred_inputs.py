"""`make inferred ARGS=FOLDER`: for how many of other people's modules `check` finds an input that eager takes.

FOLDER is as for `make parity`. The inferred specs are filled with random data at sizes that the report accepts.
"""

import argparse
import re
import statistics
import time
import warnings
from pathlib import Path

import torch

from benchmarks.parity import MOST_PARAMETERS, described, tensors_in
from benchmarks.paritybench import cases_in
from metatensor.core.trees import map_leaves
from metatensor.symbolic import Substitution
from metatensor.workloads.request import Request


def built_if_it_runs(case):
    """The module, or None if it is large, takes no tensor, or fails in eager on the corpus's own inputs."""
    try:
        model, args, kwargs = case.build()
        if sum(weight.numel() for weight in model.parameters()) > MOST_PARAMETERS or not tensors_in((args, kwargs)):
            return None
        model.eval()(*args, **kwargs)
    except Exception:
        return None
    return case.build()[0].eval()


def run_in_eager(model, report):
    target, at_witness = report._target, Substitution(report._found.main.graph.size_witness)

    def filled(leaf):
        if not hasattr(leaf, "shape"):
            return leaf
        return torch.rand([at_witness(size) for size in leaf.shape]).to(getattr(torch, leaf.dtype.name))

    args, kwargs = map_leaves(filled, (target.args, target.kwargs))
    model(*args, **kwargs)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("pattern", nargs="?", default="", help="of the names of the cases")
    parser.add_argument("--part", choices=["tune", "judge"], default="judge")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    seen, seconds, found = set(), [], 0
    for case in cases_in(options.folder, options.part, needs_weights=False):
        if case.source in seen or not re.search(options.pattern, case.name):
            continue
        seen.add(case.source)
        if (model := built_if_it_runs(case)) is None:
            continue
        started = time.process_time()
        try:
            report = Request(model).check()
            run_in_eager(model, report)
            found += not report.errors
            shown = f"{report.verdict}: {report.assumptions[0].splitlines()[-1]}"
        except Exception as error:
            shown = f"MISS: {described(error)}"
        seconds.append(time.process_time() - started)
        print(f"{case.name} ({seconds[-1]:.1f} s): {shown}", flush=True)
    print(f"{found} of {len(seconds)} got an input that works, in a median of {statistics.median(seconds):.2f} s")


if __name__ == "__main__":
    main()
