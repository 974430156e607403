"""What CUDA refuses. PyTorch's OpInfo and its documentation are the oracles, since there is no card."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map_only

import metatensor as mt
from metatensor.core.registry import all_operators
from metatensor.hardware import refusals
from metatensor.runtime.errors import UnsupportedDTypeError
from metatensor.torch import fake_mode, function

pytestmark = pytest.mark.filterwarnings("ignore")
# A build without CUDA cannot ask the card whether its products take bfloat16, and leaves that dtype out.
ASK_THE_CARD = {"addbmm", "bmm", "matmul", "__rmatmul__", "nn.functional.bilinear"}
# In these, the CUDA library holds kernels that OpInfo does not list, or no operator of a model is meant.
LEFT_OUT = {"angle", "norm", "histogramdd", "native_dropout_backward", "torch._scaled_mm", "torch._scaled_mm_v2"}
DIFFERING = [op for op in op_db if set(op.supported_dtypes("cpu")) - set(op.supported_dtypes("cuda"))]


def on_the_card(real):
    return torch.empty(real.shape, dtype=real.dtype, device="cuda")


def is_refused(op, dtype):
    """Whether one of the operator's first samples has no kernel on CUDA."""
    for _, sample in zip(range(12), op.sample_inputs("cpu", dtype)):
        with fake_mode():
            given = sample.input, sample.args, sample.kwargs
            first, args, kwargs = tree_map_only(torch.Tensor, on_the_card, given)
            try:
                op(first, *args, **kwargs)
            except mt.MetaTensorError as error:
                if isinstance(error, UnsupportedDTypeError):
                    return True
    return False


@pytest.mark.parametrize("op", [op for op in DIFFERING if op.name not in LEFT_OUT], ids=lambda op: op.full_name)
def test_the_missing_dtypes_are_opinfos(op):
    on_cpu, on_cuda = set(op.supported_dtypes("cpu")), set(op.supported_dtypes("cuda"))
    if op.name in ASK_THE_CARD:
        on_cuda.add(torch.bfloat16)
    tried = on_cpu & {torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float32}
    assert {dtype for dtype in tried if is_refused(op, dtype)} == tried - on_cuda


def test_every_row_names_an_operator():
    assert {operator.stem for operator in all_operators()} >= refusals._LISTED


@pytest.mark.parametrize(("device", "is_ok"), [("cpu", True), ("cuda", False)])
def test_check_knows_of_it_in_both_front_ends(device, is_ok):
    links = mt.spec(f"int64[n, n]@{device}")
    assert mt.check(lambda x: x @ x, links).ok is is_ok
    assert mt.check(function(lambda x: x @ x), links).ok is is_ok


def test_a_half_fft_needs_a_power_of_two():
    transform = function(lambda x: torch.fft.rfft(x))
    report = mt.check(transform, mt.spec("float16[batch, n]@cuda"))
    assert [n for n in range(1, 70) if report.holds(batch=2, n=n)] == [1, 2, 4, 8, 16, 32, 64]
    assert mt.check(transform, mt.spec("float32[batch, 192]@cuda")).ok


@pytest.mark.parametrize(("length", "is_refused"), [(2**31 - 1, False), (2**31, True)])
def test_a_sorted_axis_has_a_limit(length, is_refused):
    with fake_mode(), pytest.raises(mt.ShapeError, match="at most") if is_refused else contextlib.nullcontext():
        assert torch.empty(length, device="cuda").sort().values.shape == (length,)


def test_a_limit_is_no_constraint_on_a_size_without_a_bound():
    assert not mt.check(function(lambda x: x.sort().values), mt.spec("float32[n]@cuda")).constraints


@pytest.fixture
def deterministic():
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)


def classes(*shape):
    return torch.zeros(shape, dtype=torch.long, device="cuda")


@pytest.mark.parametrize(
    ("layer", "is_refused"),
    [
        (nn.AdaptiveAvgPool2d(3), True),
        (nn.AdaptiveMaxPool2d(3), True),
        (lambda x: F.cross_entropy(x, classes(2, 8, 8)), True),
        (lambda x: F.grid_sample(x, x.new_zeros(2, 4, 4, 2)), True),
        (lambda x: x.median(1).values, True),
        # These become a mean, or have a deterministic form.
        (nn.AdaptiveAvgPool2d(1), False),
        (nn.AdaptiveAvgPool3d(1), False),
        (lambda x: F.adaptive_avg_pool1d(x[0], 1), False),
        (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), False),
        (lambda x: F.cross_entropy(x, classes(2, 8, 8), reduction="none"), False),
        (lambda x: F.cross_entropy(x.flatten(1), classes(2)), False),
        (lambda x: x.detach().median() * x, False),
    ],
)
def test_deterministic_mode_refuses_from_when_it_is_on(deterministic, layer, is_refused):
    def step():
        x = torch.ones(2, 3, 8, 8, device="cuda", requires_grad=True)
        layer(x).sum().backward()
        assert x.grad.shape == x.shape

    with fake_mode():
        step()
        deterministic(True, warn_only=True)
        step()
        deterministic(True)
        with pytest.raises(RuntimeError, match="no deterministic") if is_refused else contextlib.nullcontext():
            step()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_cudnn_has_no_backward_pass_in_eval_mode(kind):
    with fake_mode():
        layer, x = kind(4, 4).cuda().eval(), torch.ones(3, 2, 4, device="cuda")
        with torch.backends.cudnn.flags(enabled=False):
            layer(x)[0].sum().backward()
        with pytest.raises(RuntimeError, match="eval mode"):
            layer(x)[0].sum().backward()


@pytest.mark.parametrize(("device", "is_ok"), [("cpu", True), ("cuda", False)])
def test_a_generator_of_the_host_draws_only_there(device, is_ok):
    generator = torch.Generator()
    noisy = function(lambda x: x + torch.randn(x.shape, generator=generator, device=x.device))
    assert mt.check(noisy, mt.spec(f"float32[n]@{device}")).ok is is_ok
