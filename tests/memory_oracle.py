"""The CPU allocator's real peak, from the profiler's allocation events."""

import gc
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile


@contextmanager
def without_earlier_garbage():
    """Collected during a measurement, it would count as a free. To collect it first takes a second in a whole run."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def real_peak(function, *args, held=()):
    """The most bytes alive during the call, with those of the tensors in `args` and `held`."""
    tensors = [
        each
        for item in (*args, *held)
        for each in ([*item.parameters(), *item.buffers()] if isinstance(item, torch.nn.Module) else [item])
    ]
    storages = {
        each.untyped_storage().data_ptr(): each.untyped_storage().nbytes()
        for each in tensors
        if isinstance(each, torch.Tensor)
    }
    with without_earlier_garbage(), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = function(*args)
    del result
    events = [each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return sum(storages.values()) + max(accumulate(changes, initial=0))
