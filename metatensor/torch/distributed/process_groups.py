"""A process group that sends nothing, so that one rank of many can be traced in this process alone."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import distributed

from ... import torch_private
from ...symbolic import UndecidedError

# PyTorch has one default group for the whole process.
_default_group = threading.RLock()


def start_fake_group(init_process_group: Callable[..., None], world_size: int, rank: int = 0) -> None:
    """Make the default group a fake one. It is given PyTorch's function, which a dry run has replaced."""
    init_process_group("fake", rank=rank, world_size=world_size, store=torch_private.fake_store())


@contextmanager
def fake_process_group(world_size: int, rank: int = 0) -> Iterator[None]:
    """A block in which this process is one rank of `world_size`.

    In a trace, `init_device_mesh("cuda", ...)`, `fully_shard`, DTensor and the collectives then work without a GPU.
    """
    with _default_group:
        if distributed.is_initialized():
            raise UndecidedError("ranks cannot be modelled in a process that has a process group already")
        # PyTorch would go on putting the rank in front of every traceback.
        hook = sys.excepthook
        start_fake_group(distributed.init_process_group, world_size, rank)
        try:
            yield
        finally:
            sys.excepthook = hook
            torch_private.forget_meshes()
            if distributed.is_initialized():
                distributed.destroy_process_group()
