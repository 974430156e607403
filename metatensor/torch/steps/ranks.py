"""How a step is spread over ranks: the choices, which of them go together, and how they read as assumptions."""

from __future__ import annotations

from dataclasses import dataclass

from ...symbolic import SpecError
from ...symbolic.limits import require_at_most

_STAGES = {
    0: "DDP keeps the whole model and optimizer on each of {} ranks, with buckets for a second copy of the gradients.",
    1: "ZeRO 1 is DDP over {} ranks with ZeroRedundancyOptimizer, which deals out whole tensors; this is the fullest.",
    2: "ZeRO 2 is FSDP2 over {} ranks with a unit for each block, whose weights stay gathered until its backward pass.",
    3: "FSDP2 (ZeRO 3) shards weights, gradients and optimizer state over {} ranks, with a unit for each block.",
}


@dataclass(frozen=True)
class RankGrid:
    """There are `data * tensor` ranks. The `tensor` ranks of a group share one batch, and there are `data` groups."""

    data: int = 1
    tensor: int = 1
    # What the groups shard, in ZeRO's terms: nothing, the optimizer's state, the gradients too, or the weights too.
    stage: int = 0
    offload: bool = False
    # Whether they split the vocabulary too, and repeat heads of keys and values where there are too few.
    like_server: bool = False

    @classmethod
    def chosen(
        cls,
        world_size: int = 1,
        parallel: str = "fsdp",
        zero: int | None = None,
        offload: bool = False,
        tensor_parallel: int = 1,
    ) -> RankGrid:
        """From the arguments of a step, or a `SpecError` if they do not go together."""
        for name, count in ("world_size", world_size), ("tensor_parallel", tensor_parallel):
            if not isinstance(count, int) or count < 1:
                raise SpecError(f"{name} counts ranks, so it is 1 at least, and not {count!r}")
            require_at_most("ranks", count, name)
        if parallel not in ("fsdp", "ddp"):
            raise SpecError(f"parallel is fsdp or ddp, not {parallel!r}")
        if zero not in (None, 1, 2, 3):
            raise SpecError(f"zero is 1, 2 or 3, not {zero!r}")
        if parallel == "ddp" and zero in (2, 3):
            raise SpecError(f"DDP keeps whole gradients and weights, so it goes with ZeRO 1 and not with ZeRO {zero}")
        if world_size > 1 and world_size % tensor_parallel:
            raise SpecError(
                f"the world size counts all ranks, so it must be a multiple of the {tensor_parallel} "
                f"tensor-parallel ones, and {world_size} is not"
            )
        stage = zero or (3 if parallel == "fsdp" else 0)
        return cls(max(world_size // tensor_parallel, 1), tensor_parallel, stage, offload)

    @property
    def uses_fsdp(self) -> bool:
        """With one group there is nothing to shard, but FSDP2 is still what offloads the weights."""
        return self.stage >= 2 and (self.data > 1 or self.offload)

    def assumptions(self) -> list[str]:
        """What the choices mean, in short sentences."""
        sentences = []
        if self.data * self.tensor > 1:
            sentences.append(f"Figures and batch sizes are for one rank of {self.data * self.tensor}.")
        if self.tensor > 1:
            sentences.append(f"The model's own plan splits its layers over {self.tensor} ranks, which share a batch.")
        if self.data > 1:
            sentences.append(_STAGES[self.stage].format(self.data))
        elif self.stage in (1, 2) and not self.offload:
            sentences.append("With one data-parallel rank, ZeRO has nothing to shard.")
        if self.offload and self.uses_fsdp:
            kept = "until its backward pass" if self.stage == 2 else "while it runs"
            sentences.append(
                f"Weights, gradients and the optimizer are on the host; FSDP2 brings each block to the GPU {kept}."
            )
        elif self.offload:
            sentences.append("The optimizer runs on the host, on copies of its weights and of their gradients.")
        return sentences
