"""Whole NumPy programs: free sizes, NumPy's values, and tracemalloc's peak."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import metatensor as mt
from examples.numpy_programs import INPUTS
from metatensor.numpy import function
from metatensor.symbolic import Kind, substitute

SIZES = {"n": 600, "m": 500}


@pytest.mark.parametrize("program", INPUTS, ids=lambda each: each.__name__)
def test_a_program_traces_with_free_sizes(program):
    specs, random = list(map(mt.spec, INPUTS[program])), np.random.default_rng(0)
    traced = mt.trace(function(program), *specs)
    assert not [each for each in traced._graph.conditions if each.kind is Kind.PIN]
    shapes = [[substitute(size, SIZES) for size in each.shape] for each in specs]
    arrays = [
        (random.integers(99, size=shape) if each.dtype == "int64" else random.normal(0, 0.2, shape)).astype(
            each.dtype.name
        )
        for each, shape in zip(specs, shapes)
    ]
    program(*arrays)
    tracemalloc.start()
    expected = program(*arrays)
    peak = tracemalloc.get_traced_memory()[1] + sum(each.nbytes for each in arrays)
    tracemalloc.stop()
    np.testing.assert_allclose(traced.run(*arrays), expected, rtol=1e-3, atol=1e-3, strict=True)
    assert mt.estimate_memory(traced).at(**{name: SIZES[name] for name in traced.size_names}).peak == pytest.approx(
        peak, rel=0.1
    )


def test_the_command_detects_numpy_and_needs_no_pytorch():
    code = "import sys; sys.modules['torch'] = None; from metatensor.cli import main; main()"
    shown = subprocess.check_output(
        [sys.executable, "-c", code, "check", "examples/numpy_programs.py:spectrogram", "--input", "f64[n]"], text=True
    )
    assert "float64[n // 64 - 3, 129]" in shown and "needs n >= 256" in shown
