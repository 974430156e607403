"""PyTorch code on a modelled GPU."""

import pytest
import torch
from torch import nn

import metatensor as mt
from metatensor.torch import fake_mode, function, train_step
from tests.analysis.memory.test_estimate import ROWS, gpt2, layers

pytestmark = pytest.mark.filterwarnings("ignore")


def operators_of(program):
    return {node.call.operator.name for node in program.nodes}


def test_cuda_needs_no_gpu():
    with fake_mode():
        model, x = layers(1).cuda(), torch.ones(2, 256, device="cuda")
        with torch.autocast("cuda"):
            y = model(x + torch.tensor([1.0], device=x.device))
            dtypes = (
                y.dtype,
                y.softmax(-1).dtype,
                y.sum().dtype,
                nn.functional.layer_norm(y, [256]).dtype,
                y.relu().dtype,
            )
        y[0].sum().backward()
        assert x.to("cuda") is x and x.cpu().device == torch.device("cpu")
        with pytest.raises(mt.DeviceError):
            x + x.cpu()
    assert dtypes == (torch.float16, torch.float32, torch.float32, torch.float32, torch.float16)
    assert (y.is_cuda, model[0].weight.grad.device, model[0].weight.grad.dtype) == (
        True,
        torch.device("cuda:0"),
        torch.float32,
    )


@pytest.mark.parametrize(("dtype", "kernel"), [(torch.bfloat16, "flash"), (torch.float32, "efficient")])
def test_a_cuda_step_takes_cudas_kernels(dtype, kernel):
    with fake_mode():
        model = gpt2().to("cuda", dtype)
    memory = mt.estimate_memory(train_step(model), mt.spec("int64[batch, seq]@cuda"))
    assert {f"_scaled_dot_product_{kernel}_attention_backward", "native_dropout", "_foreach_sqrt"} <= operators_of(
        memory.program
    )
    at = memory.at(batch=4, seq=128)
    assert at.device == "cuda:0" and at.peak <= at.allocator().allocated <= at.allocator().reserved < at.total()


def test_code_that_calls_the_cuda_runtime_traces_without_a_gpu():
    def step(x):
        torch.cuda.synchronize()
        with torch.cuda.device(x.device), torch.random.fork_rng([x.device]), torch.device("cuda"):
            made = torch.tensor([1.0]) + x.new(1) + x.new_tensor([2.0]) + torch.ones(1, device="cpu").type(x.type())
        return x.to(torch.cuda.current_device()) + made.to("cuda" if torch.cuda.is_available() else "cpu")

    assert repr(mt.trace(function(step), mt.spec("f32[n]@cuda")).outputs) == "MetaTensor(float32[n]@cuda:0)"
    if not torch.cuda.is_available():
        assert mt.check(function(lambda x: torch.cuda.cudart()), mt.empty(1)).verdict == "undecided"


def test_cudas_fused_rms_norm_has_the_gradients_of_the_cpus():
    def gradients(x, weight, device):
        x, weight = (each.to(device).requires_grad_() for each in (x, weight))
        return torch.autograd.grad(nn.functional.rms_norm(x, [8], weight).square().sum(), [x, weight])

    program = mt.trace(function(lambda x, w: gradients(x, w, "cuda")), mt.spec("f32[n, 8]"), mt.spec("f32[8]"))
    assert "_fused_rms_norm_backward" in operators_of(program)
    x, weight = torch.randn(3, 8), torch.randn(8)
    for got, expected in zip(program.run(x.numpy(), weight.numpy()), gradients(x, weight, "cpu"), strict=True):
        torch.testing.assert_close(torch.as_tensor(got), expected, atol=1e-4, rtol=1e-4)


def test_pinning_makes_a_copy_on_the_host():
    pinned = mt.estimate_memory(function(lambda x: x.pin_memory()), ROWS)
    assert pinned.at(n=4).by_device == {"cpu": 2 * 4 * 256 * 4}
    with pytest.raises(mt.DeviceError, match="pinned"):
        mt.trace(function(lambda x: x.cuda().pin_memory()), ROWS)


def test_gradients_are_clipped_with_the_list_operators_on_request():
    with fake_mode():
        model = nn.Linear(4, 4).cuda()
        model(torch.ones(2, 4, device="cuda")).sum().backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True).is_cuda
        nn.utils.clip_grad_value_(model.parameters(), 1.0, foreach=True)
