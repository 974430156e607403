"""The node cases that the onnx package generates, against their expected outputs.

Each case is loaded twice. With its inputs as initializers, the trace alone must give the shapes and dtypes. With them
as inputs, a run must give the values, and so must a run of the first form.

    python -m benchmarks.onnx.cases [PATTERN]
"""

import re
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

import metatensor as mt
from metatensor.api.program import graph_of
from metatensor.symbolic import Substitution

TRAINING = re.compile(r"training|test_(adagrad|adam|momentum|nesterov|gradient)")
RANDOM = {"Bernoulli", "RandomUniformLike"}


class Outcome(NamedTuple):
    has_shapes: bool
    has_values: bool
    # Whether an answer was given that differs from the expected one, as against none.
    is_wrong: bool = False
    cause: str = ""


def all_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def left_out(case):
    """Why a case does not count, or None."""
    graph = case.model.graph
    if any(f"elem_type: {TensorProto.STRING}\n" in str(value) for value in (*graph.input, *graph.output)):
        return "strings"
    if graph.node[0].op_type == "ImageDecoder":
        return "images"
    return "training" if TRAINING.search(case.name) else None


def as_array(value):
    if isinstance(value, list):
        return list(map(as_array, value))
    if value is None:
        return None
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def as_spec(value):
    if isinstance(value, list):
        return list(map(as_spec, value))
    return None if value is None else mt.empty(value.shape, dtype=value.dtype.name)


def tensors_in(outputs):
    """The tensors in nested lists. A missing optional counts as one."""
    return [leaf for item in outputs for leaf in (tensors_in(item) if isinstance(item, list) else [item])]


def loaded(model, inputs, path, as_initializers):
    """The program, and the inputs that its run needs."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    inputs = dict(inputs)
    for value in list(model.graph.input) if as_initializers else ():
        if value.type.HasField("tensor_type"):
            model.graph.initializer.append(numpy_helper.from_array(inputs.pop(value.name), value.name))
            model.graph.input.remove(value)
    onnx.save(model, path)
    return mt.load(path, {name: as_spec(value) for name, value in inputs.items()}), inputs


def layouts(tensors, sizes=None):
    at_sizes = Substitution(sizes or {})
    return [None if item is None else (item.dtype.name, *map(at_sizes, item.shape)) for item in tensors_in(tensors)]


def agree(actual, expected, case):
    if layouts(actual) != layouts(expected):
        return False
    for ours, theirs in zip(tensors_in(actual), tensors_in(expected)):
        if theirs is None or (theirs.dtype.kind in "biu" and np.array_equal(ours, theirs)):
            continue
        # Rounding differs by two units in the last place of the narrow floats, which the cases' tolerance is below.
        rtol = max(case.rtol, {"bfloat16": 2**-6, "float16": 2**-9}.get(theirs.dtype.name, 0))
        wide = np.complex128 if theirs.dtype.kind == "c" else np.float64
        is_close = np.allclose(ours.astype(wide), theirs.astype(wide), rtol, case.atol, equal_nan=True)
        if theirs.dtype.kind in "biu" or not is_close:
            return False
    return True


def judge(case, folder):
    given, expected = (list(map(as_array, part)) for part in case.data_sets[0])
    inputs, path = dict(zip([value.name for value in case.model.graph.input], given)), Path(folder, "case.onnx")
    has_shapes = False
    try:
        fixed, rest = loaded(case.model, inputs, path, as_initializers=True)
        graph = graph_of(fixed)
        if graph.result is None or graph.memory.unfollowed:
            fixed.run(**rest)
        if layouts(list(fixed.outputs.values()), graph.witness) != layouts(expected):
            return Outcome(False, False, True, "wrong shapes")
        has_shapes = True
        if any(node.op_type in RANDOM for node in case.model.graph.node):
            return Outcome(True, False, cause="the values are random")
        for program, arrays in (fixed, rest), loaded(case.model, inputs, path, as_initializers=False):
            if not agree(results := list(program.run(**arrays).values()), expected, case):
                if agree(results, ReferenceEvaluator(case.model).run(None, inputs), case):
                    return Outcome(
                        True, False, cause="onnx's own evaluator gives our values, and not the expected ones"
                    )
                return Outcome(True, False, True, "wrong values")
    except mt.MetaTensorError as error:
        return Outcome(has_shapes, False, cause=re.sub(r" (at|in) node .*", "", str(error).partition("\n")[0]))
    return Outcome(True, True)


def main(cases, pattern=""):
    counted = [case for case in cases if not left_out(case) and re.search(pattern, case.name)]
    outcomes, by_cause = [], defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for case in counted:
            outcomes.append(judge(case, folder))
            if not outcomes[-1].has_values:
                by_cause[outcomes[-1].cause].append(case.name.removeprefix("test_"))
    for cause, names in sorted(by_cause.items(), key=lambda item: -len(item[1])):
        print(f"{len(names):4}  {cause}\n      {' '.join(names)}")
    print(f"onnx {onnx.__version__}: {len(counted)} cases, {sum(map(bool, map(left_out, cases)))} more left out")
    for label, field in ("shapes and dtypes", "has_shapes"), ("values", "has_values"), ("silently wrong", "is_wrong"):
        count = sum(getattr(outcome, field) for outcome in outcomes)
        print(f"{label}: {count} ({count / len(counted):.1%})")
    return any(outcome.is_wrong for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main(all_cases(), *sys.argv[1:]))
