"""Finding functions by their code."""

import gc

from metatensor.runtime.heap import Heap


def make():
    return lambda: None


def test_functions_are_found_after_each_freeze_which_stays_in_force():
    heap, made = Heap(), [make()]
    try:
        for _ in range(2):
            gc.freeze()
            made.append(make())
            assert set(heap.functions_near([made[0].__code__])) == set(made)
            assert gc.get_freeze_count()
            made.append(make())
    finally:
        gc.unfreeze()
