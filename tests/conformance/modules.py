"""Cases from PyTorch's samples of modules: in training with gradients, and in evaluation without."""

from dataclasses import dataclass

import torch

from . import oracle
from .cases import Case
from .samples import spread


def module_infos():
    from torch.testing._internal.common_modules import module_db

    return module_db


@dataclass
class ModuleCase:
    module: torch.nn.Module
    args: tuple
    kwargs: dict

    def as_case(self):
        """The weights are arguments too, so that their gradients are compared."""
        weights = dict(self.module.named_parameters()) | dict(self.module.named_buffers())

        def call(weights, args, kwargs):
            with torch.set_grad_enabled(self.module.training):
                return torch.func.functional_call(self.module, weights, args, kwargs)

        case = Case(type(self.module).__name__, call, (weights, self.args, self.kwargs))
        return (self.module.training and oracle.with_backward(case, keeps_results=True)) or case

    def __str__(self):
        return f"{self.module!r:.100} on {Case('', None, self.args, self.kwargs)}".replace("\n", "")


def layouts(case):
    return oracle.layouts(case.as_case())


def comparisons(info, limit=None):
    for training in True, False:
        torch.manual_seed(0)
        for sample in spread(info.module_inputs_func(info, "cpu", torch.float32, training, training), limit):
            built, given = sample.constructor_input, sample.forward_input
            module = info.module_cls(*built.args, **built.kwargs).train(training)
            if info.is_lazy:
                module(*given.args, **given.kwargs)
            yield layouts, ModuleCase(module, tuple(given.args), given.kwargs)
