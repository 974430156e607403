"""Process groups whose memory the profiler can follow.

gloo does each collective on a worker thread, which lets go of the tensors a moment after it reports the work done. If
the caller has let go by then, the worker frees them, and the profiler does not see that: the peak then reads too high
by a whole block's weights, as often as the scheduler pleases. So these groups make the caller the last to let go.
"""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import all_reduce, init_process_group

RECENT_COLLECTIVES = "all_gather_single", "reduce_scatter_single"
EARLIER_COLLECTIVES = "all_gather_into_tensor", "reduce_scatter_tensor"


def gloo_with_one_worker(store, rank, world_size, timeout):
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._threads, options._timeout = 1, timeout
    return dist.ProcessGroupGloo(store, rank, world_size, options)


def wait_for_the_worker(group=None):
    """The only worker lets go of each piece of work before it starts the next.

    A barrier would not do, since it keeps the work that was pending alive until the worker drops the barrier.
    """
    all_reduce(torch.zeros(1), group=group)


def freed_by_the_caller(collective):
    def call(*args, group=None, async_op=False, **kwargs):
        work = collective(*args, async_op=True, group=group, **kwargs)
        wait_for_the_worker(group)
        work.wait()
        return SimpleNamespace(wait=lambda: True, is_completed=lambda: True) if async_op else None

    return call


def broadcast_coalesced(group, tensors, buffer_bytes, source=0):
    """DDP's broadcast of the weights, through one flat copy of them. PyTorch's is compiled, so it cannot be wrapped."""
    assert sum(tensor.nbytes for tensor in tensors) <= buffer_bytes
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    freed_by_the_caller(dist.broadcast)(flat, group_src=source, async_op=False, group=group)
    for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors])):
        tensor.copy_(part.view_as(tensor))


def join_group(**options):
    """As `init_process_group` with gloo, on the loopback interface."""
    dist.Backend.register_backend("one_worker", gloo_with_one_worker, devices=["cpu"])
    init_process_group("cpu:one_worker", **options)
    dist._broadcast_coalesced = broadcast_coalesced
    # These are the collectives that FSDP2 calls. Earlier releases have other names for them.
    is_recent = hasattr(dist, "all_gather_single")
    finish_at_once(RECENT_COLLECTIVES if is_recent else EARLIER_COLLECTIVES)


def finish_at_once(names):
    """Make the caller of these collectives the last to let go, also where it asks for them to be asynchronous."""
    for name in names:
        setattr(dist, name, freed_by_the_caller(getattr(dist, name)))
