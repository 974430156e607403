"""The strides that PyTorch's C++ sees of a tensor with symbolic sizes are eager's, however the tensor came about."""

import pytest
import torch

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
