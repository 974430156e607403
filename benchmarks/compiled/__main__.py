"""`make compiled`: estimates of compiled steps against the recorded peaks. `--record` compiles and runs those that
have no record yet, which needs a C++ compiler and takes half a minute each."""

import argparse
import json
import statistics
import warnings
from importlib.metadata import version
from pathlib import Path

import torch
import transformers

import metatensor as mt
from tests.memory_oracle import real_peak

from .steps import HELD_OUT, STEPS, TUNING

RECORDS = Path(__file__).with_name("peaks.json")


def record(name):
    torch.compiler.reset()
    step = STEPS[name]
    arguments = step.prepared()
    # The first run compiles.
    step.run(*arguments)
    peak = real_peak(step.run, *arguments)
    versions = {package: version(package) for package in ("torch", "transformers", "diffusers")}
    records = json.loads(RECORDS.read_text()) | {name: {"peak": peak, **versions}}
    rows = ",\n".join(f"  {json.dumps(key)}: {json.dumps(row)}" for key, row in records.items())
    RECORDS.write_text(f"{{\n{rows}\n}}\n")
    print(f"{name:28} {peak / 2**20:9.1f}", flush=True)


def compare(title, names, records):
    errors = []
    for name in names:
        step, real = STEPS[name], records[name]["peak"]
        at = mt.estimate_memory(step.run, *step.prepared()).at()
        errors.append(abs(at.peak / real - 1))
        print(f"{name:28} {real / 2**20:9.1f} MiB {at.peak / real - 1:+8.2%}  {at.left_eager or ''}", flush=True)
    if errors:
        close = sum(error <= 0.03 for error in errors)
        print(f"{title}: median {statistics.median(errors):.2%}, {close} of {len(errors)} within 3%, ", end="")
        print(f"worst {max(errors):.2%}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="steps, or `tuning` for all that are not held out")
    parser.add_argument("--record", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    records = json.loads(RECORDS.read_text())
    chosen = list(TUNING) if options.names == ["tuning"] else options.names or list(STEPS)
    if options.record:
        for name in chosen:
            if name not in records:
                record(name)
        return
    for title, steps in ("tuning", TUNING), ("held out", HELD_OUT):
        compare(title, [name for name in chosen if name in steps and name in records], records)


if __name__ == "__main__":
    main()
