"""SciPy and scikit-learn on look-alikes. SciPy reads its switch for the array API on import, hence the subprocess."""

import os
import subprocess
import sys
import sysconfig

import numpy as np
import pytest
from scipy import fft, special

import metatensor as mt
from metatensor.numpy import function
from tests.numpy.oracle import flat

pytestmark = pytest.mark.filterwarnings("ignore")
SPEC = mt.spec("f64[n, 4]")


def data(rows):
    return np.random.default_rng(rows).uniform(0.1, 2, (rows, 4))


def assert_agrees(call, keeps_sizes_free=True):
    program = mt.trace(function(call), SPEC)
    assert not keeps_sizes_free or (program.holds(n=9) and program.holds(n=12))
    for rows in 9, 12:
        for ours, theirs in zip(flat(program.run(data(rows))), flat(call(data(rows))), strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-7, 1e-10, strict=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: (special.gamma(x), special.i0(x), special.jv(1, x), special.betainc(x, x, x / 2)),
        lambda x: (special.softmax(x, axis=1), special.logsumexp(x, axis=0)),
    ],
)
def test_scipy_as_it_comes(call):
    assert_agrees(call)


def test_a_cache_in_a_library_does_not_hide_a_pin():
    """The cache would hold the answer for one size under the symbol."""
    source = "def padded(x):\n    return np.fft.fft(x, fft.next_fast_len(x.shape[0]), 0)"
    library = {"np": np, "fft": fft, "__name__": "library"}
    exec(compile(source, sysconfig.get_path("purelib") + "/library.py", "exec"), library)
    for _ in range(2):
        assert_agrees(lambda x: library["padded"](x), keeps_sizes_free=False)


def through_the_array_api():
    import sklearn
    from scipy import integrate, stats
    from sklearn.decomposition import PCA
    from sklearn.linear_model import Ridge

    assert_agrees(lambda x: (special.log_softmax(x, axis=1), special.ndtr(x), fft.rfft(x, axis=0)))
    assert_agrees(lambda x: (stats.zscore(x), integrate.cumulative_trapezoid(x, axis=0)))
    assert_agrees(lambda x: special.rel_entr(x, data(1)))
    assert_agrees(lambda x: stats.skew(x), keeps_sizes_free=False)
    assert_agrees(fitted := Ridge().fit(data(20), data(20)[:, 0] ** 2).predict)
    sklearn.set_config(array_api_dispatch=True)
    assert_agrees(fitted)
    assert_agrees(lambda x: PCA(2, svd_solver="full").fit_transform(x), keeps_sizes_free=False)


def test_with_the_array_api_switched_on():
    code = "from tests.numpy.test_libraries import through_the_array_api; through_the_array_api()"
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"SCIPY_ARRAY_API": "1"}, cwd=root, check=True)
