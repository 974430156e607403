"""The same comparisons for PyTorch's FakeTensorMode."""

import logging

from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from . import modules, oracle
from .cases import tensors_in

SUITES = ("layouts", "rejection", "backward", "modules")
logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)


def agrees(compare, case):
    if compare is modules.layouts:
        case = case.as_case()
    case = case if compare is oracle.rejection else oracle.separate(case)
    own, expected = oracle.eager(case)
    try:
        with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True) as mode:
            fake = case.map(mode.from_tensor)
            result = fake()
    except Exception as error:
        return isinstance(expected, Exception) and isinstance(error, type(expected))
    if isinstance(expected, Exception):
        return False
    if any(type(size) is not int for each in tensors_in(result) for size in each.shape):
        # Sizes that values decide count as agreeing.
        return True
    return oracle.real_summaries(result, fake.distinct_tensors) == oracle.real_summaries(expected, own.distinct_tensors)
