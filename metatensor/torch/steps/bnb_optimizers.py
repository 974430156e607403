"""The memory of bitsandbytes' optimizers, without that package."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from ...symbolic import SpecError
from ...tracing.dispatch import current

# The elements of a moment that share a scale, and the values that one of its bytes can stand for.
_BLOCK, _LEVELS = 256, 256


class BitsAndBytesOptimizer(torch.optim.Optimizer):
    """Has the state of Adam or Lion in bitsandbytes 0.51, whose kernel updates it in place without scratch.

    `moments` is 2 for Adam and 1 for Lion. A tensor under `min_8bit_size` elements has float32 moments, and so has
    every tensor if `bits`, or the `optim_bits` of its group, is 32. `foreach` and `fused` change nothing, since there
    is only the one kernel.
    """

    def __init__(
        self,
        params: Iterable[torch.Tensor] | Iterable[dict[str, Any]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        min_8bit_size: int = 4096,
        moments: int = 2,
        bits: int = 8,
        is_paged: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        self._min_8bit_size, self._moments, self._bits, self._is_paged = min_8bit_size, moments, bits, is_paged
        # The table of each moment's levels, which all parameters share.
        self._tables: dict[int, torch.Tensor] = {}

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        if not current().decider.records:
            raise SpecError("this optimizer only models the memory of bitsandbytes' own; use that one to train")
        self._note_assumptions()
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is None:
                        continue
                    if not self.state[parameter]:
                        self.state[parameter] = self._new_state(parameter, group.get("optim_bits", self._bits))
                    parameter.add_(parameter.grad, alpha=-group["lr"])
                    # The kernel reads and writes the moments too, which counts in the step's time.
                    for moment in range(1, self._moments + 1):
                        self.state[parameter][f"state{moment}"].neg_()
        return loss

    def _new_state(self, parameter: torch.Tensor, bits: int) -> dict[str, torch.Tensor]:
        state, count = {}, parameter.numel()
        is_8_bit = bits == 8 and count >= self._min_8bit_size
        for moment in range(1, self._moments + 1):
            state[f"state{moment}"] = torch.zeros_like(parameter, dtype=torch.uint8 if is_8_bit else torch.float32)
            if is_8_bit:
                if moment not in self._tables:
                    self._tables[moment] = parameter.new_empty(_LEVELS, dtype=torch.float32)
                state[f"qmap{moment}"] = self._tables[moment]
                state[f"absmax{moment}"] = parameter.new_zeros(-(-count // _BLOCK), dtype=torch.float32)
        return state

    def _note_assumptions(self) -> None:
        memory = current().memory
        memory.lacks_values = "bitsandbytes' optimizers are modelled by their memory alone, and compute no real values"
        if self._bits == 8:
            spares_embeddings = any(group.get("optim_bits") == 32 for group in self.param_groups)
            embeddings = (
                "but float32 for embeddings, as under Trainer," if spares_embeddings else "embeddings included,"
            )
            memory.assume(
                f"The optimizer's state is bitsandbytes': 8 bits in blocks of {_BLOCK}, {embeddings} "
                f"and float32 for tensors under {self._min_8bit_size} elements."
            )
        if self._is_paged:
            memory.assume(
                "The paged optimizer's state counts as the device's; PyTorch's counters do not show it, "
                "and the driver moves it to the host if the card is full."
            )
