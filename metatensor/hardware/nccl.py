"""What NCCL holds on each GPU, outside PyTorch's allocator."""

from __future__ import annotations

from ..core.memory_annotations import MemoryAnnotations, Overhead
from .allocator_settings import MIB

_NAME = "NCCL buffers"
# A connection has a buffer for each of NCCL's protocols: 4 MiB (NCCL_BUFFSIZE), 4.7 MiB for LL128 and 0.5 MiB for LL.
# With its bookkeeping, the receiving end is allocated as 10 MiB and the sending end as 2 MiB.
_CONNECTION = 12 * MIB
# One ring for each channel. Eight GPUs on NVSwitch get 24 channels, and a machine with PCIe alone gets 2 to 4.
_CHANNELS = 24


def count_communicators(memory: MemoryAnnotations, count: int) -> None:
    """Make the line for NCCL that of so many communicators, which is one for each process group in use."""
    groups = "one process group" if count == 1 else f"each of {count} process groups"
    source = f"an allowance of {_CHANNELS} channels with NCCL's default buffers, for {groups}; less without NVLink"
    others = [overhead for overhead in memory.overheads if overhead.name != _NAME]
    memory.overheads[:] = [*others, Overhead(_NAME, count * _CHANNELS * _CONNECTION, source)]
