"""Sample arrays, and the comparison of a traced call with the same call in real NumPy."""

import numpy as np
import pytest

import metatensor as mt
from metatensor.core.tape import Value
from metatensor.core.trees import leaves
from metatensor.numpy import function


def sample(shape, dtype, seed, is_transposed):
    numbers = np.random.default_rng(seed).uniform(-4, 4, (2, *shape))
    array = np.asarray(
        {"c": numbers[0] + 1j * numbers[1], "b": numbers[0] > 0, "u": abs(numbers[0])}.get(
            np.dtype(dtype).kind, numbers[0]
        )
    ).astype(dtype)
    return np.array(array, order="F" if is_transposed else "C")


def flat(result):
    return leaves([list(result) if isinstance(result, tuple) else result])


def compare(call, *inputs, compares_values=True):
    copies = [each.copy("K") for each in inputs]
    try:
        expected = call(*copies)
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        kind = next(each for each in (IndexError, ValueError, TypeError, OverflowError) if isinstance(error, each))
        with pytest.raises((kind, mt.RunError)):
            mt.trace(function(call), *inputs).run(*copies)
        return
    program = mt.trace(function(call), *inputs)
    copies_too = [each.copy("K") for each in inputs]
    got = program.run(*copies_too)
    storages = [each.value.storage for each in program.inputs]
    for theirs, ours, traced in zip(flat(expected), flat(got), flat(program._graph.result), strict=True):
        assert np.shape(ours) == np.shape(theirs)
        if isinstance(traced, Value):
            assert ours.dtype == theirs.dtype
            assert not ours.size or (traced.storage in storages) == any(
                np.may_share_memory(theirs, each) for each in copies
            )
        if compares_values:
            tolerance = 5e-2 if "float16" in [str(each.dtype) for each in (*inputs, np.asarray(theirs))] else 2e-4
            np.testing.assert_allclose(np.asarray(ours, complex), np.asarray(theirs, complex), tolerance, tolerance)
    for theirs, ours in zip(copies, copies_too):
        np.testing.assert_allclose(ours.astype(complex), theirs.astype(complex), 1e-2)
