"""Small models from text, and onnxruntime as the oracle for them."""

import itertools

import numpy as np
import onnx
import onnx.parser

import metatensor as mt
from benchmarks.onnx.models import session_of
from metatensor.symbolic import Substitution


def write_model(path, text, opset=18, weights=None, external=False):
    """`weights` are initializers by name. With `external`, they go to `weights.bin` beside the model."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "own": 1]> {text}'
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in (weights or {}).items())
    onnx.save(model, path, save_as_external_data=external, location="weights.bin", size_threshold=0)
    return str(path)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_close(results, expected):
    for ours, theirs in zip(results.values(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 2e-5, strict=True)


def assert_runs_alike(path, **arrays):
    assert_close(mt.load(path).run(**arrays), session_of(path).run(None, arrays))


def assert_agrees(path, **ranges):
    """At each combination of sizes, `holds`, the outputs' formulas and the values are onnxruntime's.

    Returns the report. Inputs are normal floats, or ones of any other dtype.
    """
    program, session = mt.load(path), session_of(path)
    report = mt.check(program)
    for combination in itertools.product(*ranges.values()):
        sizes = dict(zip(ranges, combination))
        at_sizes, arrays = Substitution(sizes), {}
        for given in program.inputs:
            shape, dtype = map(at_sizes, given.declared.shape), given.declared.dtype.name
            arrays[given.name] = normal(*shape) if dtype == "float32" else np.ones(list(shape), dtype)
        try:
            expected = session.run(None, arrays)
        except Exception:
            expected = None
        assert report.holds(**sizes) == (expected is not None), sizes
        if expected is not None:
            assert_close(program.run(**arrays), expected)
        if expected is not None and report.outputs_where is None:
            for tensor, array in zip(report.outputs.values(), expected):
                formulas = list(map(at_sizes, tensor.shape))
                assert all(ours == theirs for ours, theirs in zip(formulas, array.shape) if isinstance(ours, int)), (
                    sizes
                )
    return report


def needs(report):
    return [needed.text for needed in report.requirements]


def shapes_of(report):
    return [list(tensor.shape) for tensor in report.outputs.values()]
