"""A trace skips PyTorch's search for dispatch rules for its own mode alone, and only while it runs."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import metatensor as mt
from metatensor.torch import function
from metatensor.torch_private import find_dispatch_rule


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        return overload(*args, **(kwargs or {}))


def test_a_rule_for_the_users_mode_applies_in_a_trace():
    def step(x):
        with Passing():
            return x.sin()

    def rule(mode, overload, types, args, kwargs):
        return args[0].cos()

    library = torch.library.Library("aten", "FRAGMENT")
    try:
        torch.library.register_torch_dispatch("aten::sin", Passing, rule, lib=library)
        assert step(torch.zeros(())) == 1
        program = mt.trace(function(step), mt.spec("float32[3]"))
    finally:
        library._destroy()
    assert [node.operator for node in program.nodes] == ["cos"]


def test_pytorchs_function_is_put_back_after_a_failure():
    before = find_dispatch_rule.__code__, find_dispatch_rule.__defaults__
    with pytest.raises(ZeroDivisionError):
        mt.trace(function(lambda x: 1 / 0), mt.spec("float32[3]"))
    assert (find_dispatch_rule.__code__, find_dispatch_rule.__defaults__) == before
