"""The model of CUDA's caching allocator."""

import math
import random

import pytest

from metatensor.core.memory_annotations import AllocatorCall
from metatensor.hardware.allocator import Allocation, Allocator, AllocatorPeaks, Schedule
from metatensor.hardware.allocator_settings import MIB, settings_of


def simulate(rows, expandable_segments=False, capacity=None, settings="", calls=()):
    """On a card of 1,000 MiB."""
    settings = settings_of([f"expandable_segments:{expandable_segments},{settings}"])
    allocator = Allocator(settings, capacity or math.inf, 1000 * MIB)
    Schedule([Allocation(*row) for row in rows], calls).replay([row[0] for row in rows], allocator)
    return AllocatorPeaks(allocator.most_allocated, allocator.most_reserved)


def test_the_allocator_rounds_pools_and_splits():
    assert simulate([(1, 0, 1)]) == (512, 2 * MIB)
    assert simulate([(2 * MIB, 0, 2), (3 * MIB, 1, 2)]) == (5 * MIB, 20 * MIB)
    # One MiB left over is too little to split off.
    assert simulate([(11 * MIB, 0, 1)]) == (12 * MIB, 12 * MIB)
    growing = [(size * MIB, step, step + 1) for step, size in enumerate((30, 40, 50))]
    assert (simulate(growing).reserved, simulate(growing, expandable_segments=True).reserved) == (120 * MIB, 60 * MIB)


GROWING = [(size * MIB, step, step + 1) for step, size in enumerate((30, 40, 50))]


@pytest.mark.parametrize(("capacity", "reserved"), [(120, 120), (119, 70), (60, 50), (50, 50), (49, 50)])
def test_cached_segments_are_handed_back_before_memory_runs_out(capacity, reserved):
    assert simulate(GROWING, capacity=capacity * MIB).reserved == reserved * MIB


def test_a_segment_that_is_partly_in_use_stays_unless_it_is_expandable():
    # The 2 MiB pin the first segment, which is too small for the last request.
    requests = [(100 * MIB, 0, 1), (2 * MIB, 1, 3), (120 * MIB, 2, 3)]
    assert simulate(requests, capacity=150 * MIB).reserved == 220 * MIB
    assert simulate(requests, expandable_segments=True, capacity=150 * MIB).reserved == 140 * MIB


def test_the_pages_of_a_hole_are_unmapped_and_mapped_again():
    requests = [(100 * MIB, 0, 1), (20 * MIB, 0, 4), (120 * MIB, 1, 2), (100 * MIB, 2, 4), (100 * MIB, 2, 4)]
    assert simulate(requests, expandable_segments=True).reserved == 240 * MIB
    assert simulate(requests, expandable_segments=True, capacity=220 * MIB).reserved == 220 * MIB


@pytest.mark.parametrize("settings", ["", "max_split_size_mb:32,roundup_power2_divisions:4,large_segment_size_mb:24"])
@pytest.mark.parametrize("expandable", [False, True])
def test_any_requests_are_served_and_a_capacity_that_is_not_reached_changes_nothing(expandable, settings):
    draw = random.Random(0)
    for _ in range(60):
        births = [draw.randrange(40) for _ in range(50)]
        requests = [(int(2 ** draw.uniform(8, 28)), born, born + draw.randint(1, 9)) for born in births]
        live = max(sum(nbytes for nbytes, born, freed in requests if born <= step < freed) for step in range(40))
        unlimited = simulate(requests, expandable, None, settings)
        assert simulate(requests, expandable, unlimited.reserved, settings) == unlimited
        tight = simulate(requests, expandable, live, settings)
        assert live <= tight.allocated <= tight.reserved


def test_other_streams_hand_their_cached_segments_back_before_memory_runs_out():
    requests = [Allocation(100 * MIB, 0, 1, stream=1), Allocation(100 * MIB, 1, 2)]
    assert [simulate(requests, capacity=each).reserved for each in (None, 150 * MIB)] == [200 * MIB, 100 * MIB]


def test_a_block_above_the_largest_split_serves_only_a_request_of_nearly_its_size():
    pinning = [(100 * MIB, 0, 1), (2 * MIB, 1, 3), (120 * MIB, 2, 3)]
    assert simulate(pinning, capacity=150 * MIB, settings="max_split_size_mb:64").reserved == 140 * MIB
    for second, expected in (90, (100, 100)), (70, (100, 170)):
        usage = simulate([(100 * MIB, 0, 1), (second * MIB, 1, 2)], settings="max_split_size_mb:64")
        assert usage == tuple(size * MIB for size in expected)


def test_one_oversized_segment_is_handed_back_before_the_whole_cache():
    allocator = Allocator(settings_of(["max_split_size_mb:64"]), room=300 * MIB)
    for block in [allocator.allocate(size * MIB) for size in (30, 200)]:
        allocator.free(block)
    allocator.allocate(100 * MIB)
    assert (allocator.reserved, allocator.retries) == (130 * MIB, 0)


def test_divisions_let_growing_requests_share_a_block():
    growing = [(size * MIB, step, step + 1) for step, size in enumerate((66, 70, 74))]
    assert simulate(growing).reserved == 210 * MIB
    assert simulate(growing, settings="roundup_power2_divisions:4").reserved == 80 * MIB


def test_garbage_is_collected_only_under_a_fraction():
    settings = "garbage_collection_threshold:0.1"
    assert simulate(GROWING, settings=settings).reserved == 120 * MIB
    # Above 50 MiB, the older of the two unused segments goes.
    assert simulate(GROWING, settings=f"{settings},per_process_memory_fraction:0.5").reserved == 90 * MIB


@pytest.mark.parametrize(
    ("call", "reserved"),
    [
        ((2, AllocatorCall(None)), 70),
        ((1, AllocatorCall(None, fraction=0.06)), 50),
        ((0, AllocatorCall(None, settings="expandable_segments:True")), 60),
        ((0, AllocatorCall(None, settings="per_process_memory_fraction:0.06")), 120),
    ],
)
def test_calls_take_effect_at_their_step(call, reserved):
    assert simulate(GROWING, calls=[call]).reserved == reserved * MIB
