"""Every `_foreach` overload, with arguments made from its schema, and the fused optimizers."""

import torch

from metatensor.core.registry import all_operators
from metatensor.torch.engine.overrides import overload_named

from ..cases import row, t

aten = torch.ops.aten


def tensors(salt=0):
    """Between 0 and 1, where every function is defined."""
    return [t(3, 4, low=0.1, high=0.9 - salt / 10).T, t(2, 2, low=0.1, high=0.9 - salt / 10)]


def argument(overload, position, declared):
    if declared.name == "scalars" and str(declared.type) == "Tensor":
        return torch.tensor([0.5, 2.0])
    if overload.overloadpacket is aten._foreach_mm:
        return [t(3, 3), t(2, 2)]
    by_type = {"List[Tensor]": tensors(position), "List[number]": [0.5, 2], "number": 0.5, "Tensor": torch.tensor(0.5)}
    return by_type[str(declared.type)]


def foreach_row(overload):
    needed = [each for each in overload._schema.arguments if not each.has_default_value()]
    return row(overload, *[argument(overload, position, each) for position, each in enumerate(needed)])


SGD = dict(weight_decay=0.1, momentum=0.9, lr=0.1, dampening=0.1, nesterov=False, maximize=False, is_first_step=False)
ADAM = dict(lr=0.1, beta1=0.9, beta2=0.99, weight_decay=0.1, eps=1e-8, amsgrad=True, maximize=False)
ADAGRAD = dict(lr=0.1, lr_decay=0.1, weight_decay=0.1, eps=1e-8, maximize=False)
TENSOR_LR = dict(lr=torch.tensor(0.1))
names = [each.name for each in all_operators(installed=False) if each.name.startswith("_foreach")]
moments = [[each.contiguous() for each in tensors(salt)] for salt in range(5)]
steps = [torch.tensor(2.0), torch.tensor(3.0)]

ROWS = [
    *[foreach_row(overload_named(name)) for name in names if not name.endswith("out")],
    row(aten._fused_sgd_.default, *moments[:3], **SGD),
    row(aten._fused_adam_.default, *moments, steps, **ADAM),
    row(aten._fused_adamw_.default, *moments, steps, **ADAM),
    row(aten._fused_adagrad_.default, *moments[:3], steps, **ADAGRAD),
    row(aten._fused_sgd_.tensor_lr, *moments[:3], **SGD | TENSOR_LR),
    row(aten._fused_adam_.tensor_lr, *moments, steps, **ADAM | TENSOR_LR),
    row(aten._fused_adamw_.tensor_lr, *moments, steps, **ADAM | TENSOR_LR),
    row(aten._fused_adagrad_.tensor_lr, *moments[:3], steps, **ADAGRAD | TENSOR_LR),
    row(aten._amp_foreach_non_finite_check_and_unscale_.default, tensors(), torch.zeros(1), torch.tensor([0.5])),
    row(aten._amp_update_scale_.default, torch.ones(1), torch.ones(1, dtype=torch.int32), torch.zeros(1), 2.0, 0.5, 2),
]
