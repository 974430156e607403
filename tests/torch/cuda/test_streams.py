"""Code that uses CUDA's streams and events, on the modelled GPU."""

import pytest
import torch

import metatensor as mt
from metatensor.torch import function

ON_GPU = mt.spec("f32[n, 8]@cuda")


@function
def prefetching(batch, weight):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        moved = batch.to("cuda", non_blocking=True)
    torch.cuda.current_stream().wait_stream(side)
    moved.record_stream(torch.cuda.current_stream())
    return moved * weight


def test_a_copy_on_a_side_stream_takes_the_memory_of_a_copy():
    assert "record_stream" in [node.operator for node in mt.trace(prefetching, mt.spec("f32[n, 8]"), ON_GPU).nodes]
    assert mt.estimate_memory(prefetching, mt.spec("f32[n, 8]"), ON_GPU).at(n=10).peak == 3 * 10 * 8 * 4


@pytest.mark.parametrize("new_stream", [lambda: torch.cuda.Stream(priority=-1), lambda: torch.Stream("cuda")])
def test_the_current_stream_is_the_one_last_entered(new_stream):
    @function
    def switch(x):
        side, default = new_stream(), torch.cuda.current_stream()
        assert isinstance(side, torch.cuda.Stream) and isinstance(side, torch.Stream)
        assert side != default == torch.cuda.default_stream() and side.device == x.device
        with side:
            assert torch.cuda.current_stream() == torch.accelerator.current_stream() == side
            with torch.cuda.stream(None):
                assert torch.cuda.current_stream() == side
        assert torch.cuda.current_stream() == default
        torch.cuda.set_stream(side)
        return x

    # The second trace starts on the default stream again.
    for _ in range(2):
        mt.trace(switch, ON_GPU)


@pytest.mark.parametrize("module", [torch, torch.cuda])
def test_events_have_happened_once_recorded(module):
    @function
    def timed(x, timing):
        start, end = module.Event(enable_timing=timing), module.Event(enable_timing=timing)
        start.record()
        assert torch.cuda.current_stream().record_event(end) is end
        end.synchronize()
        assert end.query() and isinstance(end, module.Event) and start.elapsed_time(end) > 0
        return x

    mt.trace(timed, ON_GPU, True)
    with pytest.raises(mt.MetaTensorError, match="enable_timing"):
        mt.trace(timed, ON_GPU, False)


def test_the_cpus_streams_stay_real_and_nothing_stays_replaced():
    before = torch.Stream, torch.Event, vars(torch.cuda.Stream)["__new__"], torch.cuda.stream

    @function
    def on_cpu(x):
        assert type(torch.Stream("cpu")) is before[0] and isinstance(torch.Stream("cpu"), torch.Stream)
        return x

    mt.trace(on_cpu, ON_GPU)
    assert (torch.Stream, torch.Event, vars(torch.cuda.Stream)["__new__"], torch.cuda.stream) == before
