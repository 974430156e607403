"""Exported models against onnxruntime: at which sizes they work, and their values there.

python -m benchmarks.onnx.models FOLDER [PATTERN]
"""

import re
import sys
from pathlib import Path

import numpy as np
import onnxruntime

import metatensor as mt
from metatensor.symbolic import Substitution

# The batch, and then the other free axes in order.
IMAGE_SIZES = [(2, 64, 64), (1, 64, 64), (3, 56, 56), (1, 96, 64), (1, 65, 71), (1, 33, 32), (2, 16, 16), (1, 7, 9)]
TEXT_SIZES = [(2, 12), (1, 1), (3, 7), (1, 38), (1, 39), (2, 40), (1, 41), (1, 43), (1, 100)]
# Masks for tokens of shape (2, 12), where the exporter gave the mask sizes of its own.
OTHER_MASKS = [(1, 12), (3, 12), (2, 1), (2, 11), (2, 13)]
AUDIO_SIZES = [(2, 4000), (1, 400), (1, 399), (3, 1234), (1, 9)]


def session_of(model):
    """A session without optimisations, which would change which sizes fail."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def trials(program):
    """The sizes to try, by name. An axis that the exporter has fixed stays as it is."""
    first = program.inputs[0].declared
    table = IMAGE_SIZES if first.ndim == 4 else AUDIO_SIZES if first.dtype.is_inexact else TEXT_SIZES
    found = []
    rows = [[(row[0], 3, *row[1:]) if first.ndim == 4 else row] * len(program.inputs) for row in table]
    if len(program.inputs) == 2 and len(program.size_names) > 2:
        rows += [[(2, 12), mask] for mask in OTHER_MASKS]
    for shapes in rows:
        axes = [pair for given, shape in zip(program.inputs, shapes) for pair in zip(given.declared.shape, shape)]
        sizes = {size.name: actual for size, actual in axes if isinstance(size, mt.Dim)}
        if sizes not in found:
            found.append(sizes)
    return found


def inputs_at(program, sizes, random):
    arrays = {}
    for given in program.inputs:
        shape = tuple(map(Substitution(sizes), given.declared.shape))
        if given.declared.dtype.is_inexact:
            arrays[given.name] = random.standard_normal(shape, np.float32)
        else:
            arrays[given.name] = np.ones(shape, np.int64) if "mask" in given.name else random.integers(3, 100, shape)
    return arrays


def compare(path):
    """The report, and for each size that was tried: "works", "fails", "undecided" or how we differ."""
    program, session, random = mt.load(path), session_of(str(path)), np.random.default_rng(0)
    report, outcomes = mt.check(program), []
    for sizes in trials(program):
        arrays = inputs_at(program, sizes, random)
        try:
            expected = session.run(None, arrays)
        except Exception:
            expected = None
        holds = report.holds(**sizes)
        if holds is None:
            outcomes.append("undecided")
        elif holds != (expected is not None):
            outcomes.append(f"holds is {holds} at {sizes}")
        elif holds:
            pairs = zip(program.run(**arrays).values(), expected, strict=True)
            agree = all(a.shape == b.shape and np.allclose(a, b, 0, 1e-4 * abs(b).max(initial=0)) for a, b in pairs)
            outcomes.append("works" if agree else f"other values at {sizes}")
        else:
            outcomes.append("fails")
    return report, outcomes


def main(folder, pattern=""):
    agreeing, paths = 0, [path for path in sorted(Path(folder).glob("*.onnx")) if re.search(pattern, path.name)]
    for path in paths:
        report, outcomes = compare(path)
        others = [outcome for outcome in outcomes if outcome not in ("works", "fails")]
        agreeing += not others
        needs = "; ".join(needed.text for needed in report.requirements)
        counts = f"works at {outcomes.count('works')}, fails at {outcomes.count('fails')}"
        print(
            f"{path.stem:46} {report.verdict:9} {counts} {others or ''} {needs:.150} {report.warnings[:1] or ''}",
            flush=True,
        )
    print(f"{agreeing} of {len(paths)} files agree with onnxruntime {onnxruntime.__version__} at all the sizes")
    return agreeing < len(paths)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
