"""A run repeats the random numbers of Python and NumPy only where eager does."""

import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import metatensor as mt
import metatensor.numpy
import metatensor.torch

OUTER, OUTER_NUMPY = random.Random(0), np.random.RandomState(0)
FRONTENDS = pytest.mark.parametrize("mark", [mt.torch.function, mt.numpy.function], ids=["torch", "numpy"])
FRESH = {
    "python": lambda: random.random(),
    "new Random": lambda: random.Random().random(),
    "outer Random": lambda: OUTER.random(),
    "numpy": lambda: np.random.normal(),
    "new RandomState": lambda: np.random.RandomState().normal(),
    "new Generator": lambda: np.random.Generator(np.random.PCG64()).normal(),
    "outer RandomState": lambda: OUTER_NUMPY.normal(),
    "drawn seed": lambda: random.seed(random.random()) or random.random(),
    "no seed": lambda: np.random.seed() or np.random.normal(),
}
SEEDED = {
    "python": lambda: random.seed(1) or random.random(),
    "Random": lambda: random.Random(1).random(),
    "numpy": lambda: np.random.seed(1) or np.random.normal(),
    "RandomState": lambda: np.random.RandomState(1).normal(),
    "Generator": lambda: np.random.default_rng(1).normal(),
}


@FRONTENDS
@pytest.mark.parametrize("name", FRESH)
def test_each_run_draws_anew(mark, name, tmp_path):
    program = mt.trace(mark(lambda x: x + FRESH[name]()), mt.spec("f64[n]"))
    assert len({program.run(np.zeros(1))[0] for _ in range(3)}) == 3
    with pytest.raises(mt.FormatError, match="the same in every run"):
        program.save(tmp_path / "p.mtp")


@FRONTENDS
@pytest.mark.parametrize("name", SEEDED)
def test_seeded_draws_are_saved(mark, name, tmp_path):
    mt.trace(mark(lambda x: x + SEEDED[name]()), mt.spec("f64[n]")).save(tmp_path / "p.mtp")
    assert mt.load(tmp_path / "p.mtp").run(np.zeros(1))[0] == SEEDED[name]()


def test_runs_follow_the_callers_seed_as_eager_does():
    def noisy(x):
        return x * random.random() + torch.from_numpy(np.random.rand(2))

    program, results = mt.trace(mt.torch.function(noisy), mt.spec("f64[2]")), []
    for call in noisy, program.run:
        random.seed(3)
        np.random.seed(3)
        results.append([np.asarray(call(torch.ones(2).double())) for _ in range(2)])
    np.testing.assert_allclose(*results)


FIRST_USE_IN_A_TRACE = """
import sys, numpy as np, metatensor as mt
x, zero = mt.spec("f64[n]"), np.zeros(1)
was_loaded = "numpy.random" in sys.modules
mt.trace(lambda x: x + 1, x)
assert ("numpy.random" in sys.modules) == was_loaded
program = mt.trace(lambda x: x + ({draw}), x)
print(len({{program.run(zero)[0] for _ in range(3)}}))
assert np.random.normal() != np.random.RandomState(1).normal(size=2)[1]
assert np.random.__loader__ is np.random.__spec__.loader and type(np.random.__loader__) is type(np.__loader__)
"""


@pytest.mark.parametrize(
    ("draw", "results"), [("np.random.normal()", 3), ("np.random.seed(1) or np.random.normal()", 1)]
)
def test_draws_are_seen_where_the_trace_is_first_to_import_numpys_generator(draw, results):
    printed = subprocess.check_output([sys.executable, "-c", FIRST_USE_IN_A_TRACE.format(draw=draw)])
    assert int(printed) == results
