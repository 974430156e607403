"""Each random kernel against eager's distribution. The suites cannot compare their values one by one."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils._pytree import tree_leaves

from metatensor.core.registry import all_operators
from metatensor.executors.arrays import to_numpy
from metatensor.executors.numpy.executor import NumpyExecutor

from . import oracle
from .cases import row, t

aten = torch.ops.aten
DRAWS = 20_000
# The widest gap between the two cumulative distributions. Chance exceeds it once in 30 million times.
MAX_GAP = 0.03
blank, integers = torch.zeros(DRAWS), torch.zeros(DRAWS, dtype=torch.int64)
positive, probability = t(DRAWS, low=0.5, high=4), t(DRAWS, low=0.1, high=0.5)

ROWS = [
    row(aten.rand.default, [DRAWS]),
    row(aten.rand.generator, [DRAWS], generator=None),
    row(aten.rand_like.default, blank),
    row(aten.rand_like.generator, blank, generator=None),
    row(aten.uniform.default, blank, -2.0, 3.0),
    row(aten.randn.default, [DRAWS]),
    row(aten.randn.generator, [DRAWS], generator=None),
    row(aten.randn_like.default, blank),
    row(aten.randn_like.generator, blank, generator=None),
    row(aten.normal_functional.default, blank, 2.0, 3.0),
    row(aten.normal.Tensor_Tensor, positive, probability),
    row(aten.normal.Tensor_float, positive, 3.0),
    row(aten.normal.float_Tensor, 2.0, positive),
    row(aten.normal.float_float, 2.0, 3.0, [DRAWS]),
    row(aten.randint.default, 7, [DRAWS]),
    row(aten.randint.low, -2, 7, [DRAWS]),
    row(aten.randint.generator, 7, [DRAWS], generator=None),
    row(aten.randint.low_generator, -2, 7, [DRAWS], generator=None),
    row(aten.randint_like.default, integers, 7),
    row(aten.randint_like.low_dtype, integers, -2, 7),
    row(aten.randint_like.Tensor, integers, torch.tensor(7)),
    row(aten.randint_like.generator, integers, 7, generator=None),
    row(aten.randint_like.low_generator_dtype, integers, -2, 7, generator=None),
    row(aten.random.default, blank),
    row(aten.random.default, integers.to(torch.int8)),
    row(aten.random.to, integers, 7),
    row(getattr(aten.random, "from"), integers, -2, 7),
    row(aten.randperm.default, DRAWS),
    row(aten.randperm.generator, DRAWS, generator=None),
    row(aten.cauchy.default, blank, 2.0, 3.0),
    row(aten.log_normal.default, blank, 0.5, 0.7),
    row(aten.exponential.default, blank, 3.0),
    row(aten.geometric.default, blank, 0.3),
    row(aten.bernoulli.p, blank, 0.3),
    row(aten.bernoulli.Tensor, blank, probability),
    row(aten.bernoulli.default, probability),
    row(aten.poisson.default, positive),
    row(aten.binomial.default, torch.full((DRAWS,), 9.0), probability),
    row(aten._standard_gamma.default, positive),
    row(aten._sample_dirichlet.default, t(DRAWS, 3, low=0.5, high=4)),
    row(aten.multinomial.default, torch.tensor([1.0, 4.0, 2.0]), DRAWS, True),
    row(aten.multinomial.default, torch.arange(1.0, 2 * DRAWS), DRAWS),
    row(aten.native_dropout.default, positive, 0.3, True),
    row(aten.rrelu_with_noise.default, -positive, blank, 0.1, 0.6, True),
]


@pytest.mark.parametrize("case", ROWS, ids=lambda case: case.name)
def test_a_random_kernel_has_eagers_distribution(case):
    torch.manual_seed(0)
    own = case.copied()
    expected = tree_leaves((own(), own.distinct_tensors))
    got = tree_leaves(oracle.trace(case).run(*map(to_numpy, case.copied().distinct_tensors), seed=0))
    for theirs, ours in zip(expected, got, strict=True):
        theirs, ours = theirs.double().numpy().ravel(), np.asarray(ours, float).ravel()
        if len(theirs) < DRAWS:
            np.testing.assert_array_equal(ours, theirs)
            continue
        assert stats.ks_2samp(theirs, ours, method="asymp").statistic < MAX_GAP
        # Steps between neighbours tell a shuffled result from a sorted one.
        assert stats.ks_2samp(np.diff(theirs), np.diff(ours), method="asymp").statistic < 2 * MAX_GAP


def test_every_random_kernel_has_a_row():
    executor = NumpyExecutor()
    random = {each.name for each in all_operators(installed=False) if each.random and executor.kernel(each.name)}
    # It reads the generator and draws nothing.
    random.remove("_get_random_state")
    assert not random - {case.name.removeprefix("aten.").removesuffix(".default") for case in ROWS}
