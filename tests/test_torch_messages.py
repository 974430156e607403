"""The installed PyTorch still words each error as `torch_messages` expects."""

import ctypes
import re
import subprocess
import sys

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

import metatensor as mt
from metatensor.torch import function
from metatensor.torch_messages import Message

HAS_CUDA_BUILD = torch.backends.cuda.is_built()


def in_a_trace(call):
    """Raise what PyTorch raises for `call` on a fake tensor, before the tracer can put another error in its place."""
    raised = []

    def model(x):
        try:
            call(x)
        except Exception as error:
            raised.append(error)

    mt.check(function(model), mt.spec("f32[n, 4]"))
    raise raised[0]


def write_to_a_saved_tensor():
    saved = torch.ones(2, 3, requires_grad=True).sigmoid()
    saved.add_(1).sum().backward()


def read_a_freed_storage():
    indices = torch.ones(1, dtype=torch.long)
    indices.untyped_storage().resize_(0)
    indices.item()


def build_an_extension():
    """In a process of its own, since that module imports setuptools and reads `CUDA_HOME` only once."""
    code = "import torch.utils.cpp_extension as e; e.CUDA_HOME = None; e.CUDAExtension('name', [])"
    raise OSError(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[-1])


def elementwise_kernel():
    torch.cuda.jiterator._create_jit_fn("template <typename T> T same(T x) { return x; }")(torch.ones(1))


REAL = torch.ones(2, 2)
# For each message, a call for each of its wordings, in order. None where only a build for CUDA or its tools say it.
CALLS = {
    Message.NEEDS_GPU: [
        torch.cuda.init,
        torch.cuda.Stream,
        lambda: torch.Generator("cuda"),
        lambda: torch.ops.aten.empty.memory_format([1], device=torch.device("cuda")),
        None,
        lambda: torch.accelerator.synchronize(),
        torch.cuda.Event,
        lambda: torch.cuda.set_device(0),
        build_an_extension,
        lambda: torch.cuda.nvtx.range_push("step"),
        elementwise_kernel,
    ],
    Message.NEEDS_DRIVER: [None, lambda: ctypes.CDLL("libcuda.so.0")],
    Message.MOVES_REAL_TENSOR_TO_GPU: [lambda: in_a_trace(lambda x: REAL.cuda())],
    Message.READS_MEMORY: [read_a_freed_storage],
    Message.NEEDS_PLAIN_SIZES: [
        lambda: in_a_trace(torch.to_dlpack),
        lambda: in_a_trace(lambda x: torch.sort(x, stable=x.shape[0])),
    ],
    Message.PRINTS_SIZES: [write_to_a_saved_tensor, lambda: torch.nn.Conv2d(1, 1, 1)(torch.ones(3))],
    Message.SAVED_TENSOR_WAS_WRITTEN: [write_to_a_saved_tensor],
    Message.CONSTRUCTOR_GOT_FAKE_TENSOR: [lambda: in_a_trace(lambda x: causal_lower_right(3, 4))],
    Message.ITERATES_OVER_SCALAR: [lambda: in_a_trace(lambda x: torch.FloatTensor([x.sum(), x.sum()]))],
    Message.SCHEMA_REFUSES_CALL: [lambda: torch.ops.aten.prod.dim_int(REAL, [0, 1])],
    Message.SCHEMA_REFUSES_TYPE: [lambda: torch.ops.aten.prod.dim_int(REAL, "rows")],
}


def test_every_wording_has_a_row():
    assert {message: len(calls) for message, calls in CALLS.items()} == {kind: len(kind.value) for kind in Message}


@pytest.mark.parametrize(
    ("message", "position"),
    [(message, position) for message, calls in CALLS.items() for position, call in enumerate(calls) if call],
)
def test_pytorch_still_says(message, position):
    if HAS_CUDA_BUILD and message in (Message.NEEDS_GPU, Message.MOVES_REAL_TENSOR_TO_GPU):
        pytest.skip("only a build without CUDA says this")
    with pytest.raises(Exception, match=re.compile(message.value[position], re.DOTALL)) as caught:
        CALLS[message][position]()
    assert message.search(caught.value)


def test_autograds_report_is_taken_apart():
    with pytest.raises(RuntimeError) as caught:
        write_to_a_saved_tensor()
    parts = Message.SAVED_TENSOR_WAS_WRITTEN.search(caught.value).groupdict()
    assert (parts["shape"], parts["writes"], parts["expected"]) == ("2, 3", "1", "0")


@pytest.mark.parametrize("call", [lambda x: x.apply_(abs), lambda x: x.map_(x, max), lambda x: x.map2_(x, x, max)])
def test_a_function_of_each_element_is_refused_before_pytorch_reads_memory(call):
    report = mt.check(function(lambda x: call(x + 1)), mt.spec("f32[4]"))
    assert report.verdict == "undecided" and "a trace has no elements" in str(report)
