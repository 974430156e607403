"""NVIDIA Apex's fused norms and optimizers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..chunked_loss import product_dtype
from ..launches import launch, stand_in_for
from ..layers import Norm

_PACKAGE = "Apex"


class FusedLayerNorm(nn.Module):
    """Under autocast it computes in autocast's dtype, where PyTorch's norm takes float32."""

    is_rms: ClassVar[bool] = False
    # Whether the output has the weight's dtype, and not the input's.
    is_mixed: ClassVar[bool] = False

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
        **_: object,
    ) -> None:
        super().__init__()
        shape = torch.Size([normalized_shape] if isinstance(normalized_shape, int) else normalized_shape)
        self.normalized_shape, self.eps = shape, eps
        self.elementwise_affine, self.memory_efficient = elementwise_affine, memory_efficient
        self.weight = nn.Parameter(torch.ones(shape)) if elementwise_affine else None
        self.bias = nn.Parameter(torch.zeros(shape)) if elementwise_affine and not self.is_rms else None

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        stand_in_for(_PACKAGE)
        operands: list[Any] = [input, self.weight, self.bias]
        if torch.is_autocast_enabled(input.device.type):
            operands = [None if operand is None else operand.to(product_dtype(input)) for operand in operands]
        dtype = operands[1].dtype if self.is_mixed else None
        norm = Norm(self.is_rms, len(self.normalized_shape), saves_output=self.memory_efficient, output_dtype=dtype)
        return norm(*operands)[0]


class FusedRMSNorm(FusedLayerNorm):
    is_rms = True


class MixedFusedLayerNorm(FusedLayerNorm):
    is_mixed = True


class MixedFusedRMSNorm(FusedRMSNorm):
    is_mixed = True


class _FusedOptimizer(torch.optim.Optimizer):
    """It updates all tensors in place, and has no temporaries."""

    moments: ClassVar[Sequence[str]] = ("exp_avg", "exp_avg_sq")
    # The dtype of the moments, if it is not that of the weights.
    dtype: ClassVar[torch.dtype | None] = None
    frees_gradients: ClassVar[bool] = True

    def __init__(self, params: Iterable[Any], lr: float = 1e-3, *_: object, **options: Any) -> None:
        self._frees_gradients = options.pop("set_grad_none", self.frees_gradients)
        self._has_master_weights = options.pop("master_weights", False)
        super().__init__(params, {"lr": lr, "betas": (0.9, 0.999), "weight_decay": 0.0, **options})

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none and self._frees_gradients)

    def step(self, closure: Callable[[], float] | None = None, **_: object) -> float | None:  # type: ignore[override]
        stand_in_for(_PACKAGE)
        loss = None if closure is None else closure()
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight] = {name: torch.zeros_like(weight, dtype=self.dtype) for name in self.moments}
                    if self._has_master_weights:
                        self.state[weight]["master"] = torch.zeros_like(weight, dtype=torch.float32)
            updated = [tensor for weight in weights for tensor in (weight, *self.state[weight].values())]
            if weights:
                launch(updated, [*updated, *[weight.grad for weight in weights]])
        return loss


class FusedAdam(_FusedOptimizer):
    dtype = torch.float32


class FusedLAMB(_FusedOptimizer):
    pass


class FusedNovoGrad(_FusedOptimizer):
    moments = ("exp_avg",)


class FusedAdagrad(_FusedOptimizer):
    moments = ("sum",)


class FusedSGD(_FusedOptimizer):
    moments = ("momentum_buffer",)
    frees_gradients = False


_NORMS = FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm
EXPORTS = {
    **{kind.__name__: kind for kind in (*_NORMS, FusedAdam, FusedLAMB, FusedNovoGrad, FusedAdagrad, FusedSGD)},
    "FastLayerNorm": FusedLayerNorm,
}
