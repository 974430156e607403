"""Tensors with symbolic sizes are copies of one template, and still act as eager's separate tensors do."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

import metatensor as mt
from metatensor.torch import function


def given_as_data(x):
    holder = torch.zeros(2)
    holder.data = x.transpose(0, 1)
    return holder


def transposed_in_place(x):
    return x.clone().transpose_(0, 2)


def with_plain_sizes(x):
    return x[0, 0, :4].as_strided((2, 2), (x.stride(0), 1))


def gradient_of_a_strided_view(x):
    leaf = x.transpose(0, 1).clone().requires_grad_()
    leaf.as_strided(leaf.shape, leaf.stride()).sum().backward()
    return leaf.grad


@pytest.mark.parametrize("make", [given_as_data, transposed_in_place, with_plain_sizes, gradient_of_a_strided_view])
def test_strides_are_eagers(make):
    def strides(x):
        made = make(x)
        return [x.new_zeros(stride) for stride in (*made.stride(), *torch.empty_like(made).stride())]

    program = mt.trace(function(strides), mt.spec("float32[a, b, 4]"))
    x = torch.zeros(3, 5, 4)
    assert [len(zeros) for zeros in program.run(x.numpy())] == [len(zeros) for zeros in strides(x)]


def versions(x):
    written, other = x.sin(), x.cos()
    written.add_(1)
    return written._version, other._version, x.tan()._version, written.is_set_to(other)


def inference_flags(x):
    before = x.sin()
    with torch.inference_mode():
        inside = x.sin()
    return before.is_inference(), inside.is_inference(), x.sin().is_inference()


def shapes_after_a_resize(x):
    resized, other = x.sin(), x.cos()
    resized.resize_(7)
    return resized.ndim, other.ndim, x.tan().ndim


def calls_that_a_mode_sees(x):
    seen = []

    class Noting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    with Noting():
        x.sin().cos()
    return seen


@pytest.mark.parametrize("observe", [versions, inference_flags, shapes_after_a_resize, calls_that_a_mode_sees])
def test_tensors_of_one_layout_share_no_state(observe):
    assert mt.trace(function(observe), mt.spec("float32[a, b]")).outputs == observe(torch.zeros(3, 5))
