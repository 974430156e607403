"""A trace leaves no mark on the state that it can reach, and each path starts from the same state."""

import collections
import copy
import functools
import random
import sys
import sysconfig
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from torch import nn

import metatensor as mt
import metatensor.numpy
from metatensor.torch import function

ROWS = mt.spec("float32[n, 4]")
CACHE, TABLE, STEPS = {}, None, 0


def rows(count):
    return torch.arange(4.0 * count).view(count, 4) + 1


class Stateful(nn.Module):
    """Both sides of a branch on the size use what `advance` gives."""

    def __init__(self, state, advance):
        super().__init__()
        self.state, self.advance = state, advance

    def forward(self, x):
        value = self.advance(self.state, x)
        return x * value if x.shape[0] > 3 else x + value


@dataclass(slots=True)
class Slotted:
    count: int = 0
    kept: list = field(default_factory=list)


def count_in_item(state, x):
    state[0] += 1
    return float(state[0])


def count_in_attribute(state, x):
    state.count = getattr(state, "count", 0) + 1
    return state.count


def gather(kept, x):
    kept.append(x)
    return sum(kept)


class Guarded:
    def __init__(self):
        self.lock, self.kept = threading.Lock(), []

    def __deepcopy__(self, memo):
        return Guarded()


STATES = {
    "defaultdict": (collections.defaultdict(int), count_in_item),
    "counter": (collections.Counter(), count_in_item),
    "ordered": (collections.OrderedDict({0: 0}), count_in_item),
    "user dict": (collections.UserDict({0: 0}), count_in_item),
    "array": (np.zeros(1), count_in_item),
    "namespace": (types.SimpleNamespace(), count_in_attribute),
    "slots": (Slotted(), count_in_attribute),
    "deque": (collections.deque(maxlen=3), gather),
    "nested": ({"layers": ([[]],)}, lambda state, x: gather(state["layers"][0][0], x)),
    "helper's list": (Slotted(), lambda state, x: gather(state.kept, x)),
    "with a lock": (Guarded(), lambda state, x: gather(state.kept, x)),
    "set": (set(), lambda state, x: state.add(len(state)) or len(state)),
}


def assert_unmarked(make):
    """Each path, and then the model itself, gives what a new model gives."""
    model = make()
    report = mt.check(model, ROWS)
    assert report.ok
    for count in 2, 5:
        torch.testing.assert_close(report.all_paths().run(rows(count), executor="torch"), make()(rows(count)))
    result = model(rows(5))
    assert type(result) is torch.Tensor
    torch.testing.assert_close(result, make()(rows(5)))


@pytest.mark.parametrize("name", STATES)
def test_state_below_a_module(name):
    state, advance = STATES[name]
    assert_unmarked(lambda: Stateful(copy.deepcopy(state), advance))


@pytest.mark.parametrize("generator", [random.Random, np.random.default_rng])
def test_a_generator_below_a_module_moves_with_runs_and_not_with_traces(generator):
    model, eager = (Stateful(generator(0), lambda state, x: state.random()) for _ in range(2))
    program = mt.check(model, ROWS).all_paths()
    for count in 2, 5:
        torch.testing.assert_close(program.run(rows(count), executor="torch"), eager(rows(count)))
    torch.testing.assert_close(model(rows(5)), eager(rows(5)))


def test_layers_that_share_a_container_go_on_sharing_it():
    def make():
        kept = []
        return nn.Sequential(Stateful(kept, gather), Stateful(kept, gather))

    assert_unmarked(make)


class Hooked(nn.Module):
    def __init__(self, hook_for):
        super().__init__()
        self.layer, self.seen, self.last = nn.ReLU(), [], 0
        self.layer.register_forward_hook(hook_for(self))

    def forward(self, x):
        return self.layer(x) + sum(self.seen) + self.last

    def note(self, module, args, output):
        self.last = output * 2


HOOKS = {
    "appends": lambda model: lambda module, args, output: model.seen.append(output),
    "assigns": lambda model: lambda module, args, output: setattr(model, "last", output),
    "holds the list": lambda model: functools.partial(lambda seen, *call: seen.append(call[-1]), model.seen),
    "holds a method": lambda model: (lambda note: lambda *call: note(*call))(model.note),
    "holds a weak reference": lambda model: functools.partial(lambda ref, *call: ref().note(*call), weakref.ref(model)),
}


@pytest.mark.parametrize("name", HOOKS)
def test_hooks_that_close_over_the_module(name):
    assert_unmarked(lambda: Hooked(HOOKS[name]))


def test_a_hook_that_names_the_model_as_a_global():
    def make():
        script = {"Hooked": Hooked}
        exec("model = Hooked(lambda _: lambda *call: model.note(*call))", script)
        return script["model"]

    assert_unmarked(make)


def test_caches_of_classes_and_default_arguments():
    def make():
        class Cached(nn.Module):
            kept, calls = [], 0

            def forward(self, x, earlier=[]):  # noqa: B006
                type(self).calls += 1
                y = gather(self.kept, x) + gather(earlier, x)
                return y * self.calls if x.shape[0] > 3 else y + self.calls

        return Cached()

    assert_unmarked(make)


def scale_by_globals(x):
    global TABLE, STEPS, MADE
    STEPS += 1
    TABLE = MADE = CACHE.setdefault("table", x * STEPS)
    return TABLE if x.shape[0] > 3 else TABLE + STEPS


@pytest.mark.parametrize("mark", [function, mt.numpy.function, lambda plain: plain])
def test_globals_and_nonlocals_in_each_front_end(mark):
    factor = 1

    def model(x):
        nonlocal factor
        factor += 1
        return scale_by_globals(x) * factor

    program = mt.check(mark(model), ROWS).all_paths()
    assert (CACHE, TABLE, STEPS, factor) == ({}, None, 0, 1) and "MADE" not in globals()
    np.testing.assert_allclose(program.run(rows(5).numpy()), rows(5) * 2)
    np.testing.assert_allclose(program.run(rows(2).numpy()), (rows(2) + 1) * 2)


def test_a_functools_cache_is_emptied_only_if_it_got_fake_tensors():
    table, width = functools.cache(lambda dtype: torch.ones(4, dtype=dtype)), functools.cache(lambda: 4)
    assert mt.check(function(lambda x: x + table(x.dtype) * width()), ROWS).ok
    assert (table.cache_info().currsize, width.cache_info().currsize) == (0, 1)


def test_an_installed_package_loses_only_fake_tensors(monkeypatch):
    package = types.ModuleType("installed")
    package.__file__ = sysconfig.get_path("purelib") + "/installed.py"
    monkeypatch.setitem(sys.modules, "installed", package)
    source = """
import torch
MASKS, WARNED = {}, set()
class Layer(torch.nn.Module):
    def forward(self, x):
        WARNED.add("once")
        return x * MASKS.setdefault("mask", x > 0)
"""
    exec(source, vars(package))
    assert mt.check(package.Layer(), ROWS).ok
    assert ({}, {"once"}) == (package.MASKS, package.WARNED)


def test_logs_keep_all_but_tensors():
    shapes, outputs, by_name, calls = [], [], {}, 0

    def model(x):
        nonlocal calls
        calls += 1
        shapes.append(x.shape)
        by_name["width"] = x.shape[1]
        outputs.append(x)
        return x

    mt.trace(function(model), ROWS)
    assert (calls, [str(each[0]) for each in shapes], by_name, outputs) == (1, ["n"], {"width": 4}, [])


def test_a_returned_list_keeps_what_the_trace_put_in_it():
    widths = []
    program = mt.trace(function(lambda x, widths: widths.append(x.shape[1]) or (x, widths)), ROWS, widths)
    assert (widths, program.outputs[1]) == ([], [4])


def test_a_module_that_is_closed_over_keeps_its_settings():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout())

    def step(x):
        model(x).sum().backward()
        return model.eval().requires_grad_(False)(x)

    mt.trace(function(step), ROWS)
    assert model[1].training and model[0].weight.requires_grad and model[0].weight.grad is None


def test_what_another_thread_does_meanwhile_stays():
    inside, done, shared = threading.Event(), threading.Event(), {"served": 0}

    def model(x):
        shared["output"] = x * shared["served"]
        inside.set()
        done.wait(20)
        return x

    thread = threading.Thread(target=mt.trace, args=(function(model), ROWS))
    thread.start()
    inside.wait(20)
    shared["served"] += 1
    drawn = torch.rand(3), random.random()
    done.set()
    thread.join()
    assert shared == {"served": 1}
    assert not torch.equal(drawn[0], torch.rand(3)) and drawn[1] != random.random()


@pytest.mark.parametrize(
    "make", [lambda: Stateful([[]], lambda state, x: gather(state[0], x)), lambda: Hooked(HOOKS["appends"])]
)
def test_a_trace_in_a_second_thread_leaves_no_mark(make):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(assert_unmarked, make).result()


def test_an_object_with_its_own_update_is_no_log():
    class Once:
        calls = 0

        def update(self):
            self.calls += 1
            assert self.calls == 1

    helpers = {"once": Once()}

    def model(x):
        helpers["once"].update()
        return x + 1 if x.shape[0] > 4 else x

    assert mt.check(model, mt.spec("float32[n]")).ok
    assert helpers["once"].calls == 0


def test_large_state_and_iterators_are_put_back_or_named():
    records, counts, queue = [{"seen": 0} for _ in range(5000)], np.zeros(100_000), iter([1, 2, 3])
    endless = (number for number in range(99))

    def step(x):
        records[7]["seen"] += 1
        counts[7] += 1
        return x * records[7]["seen"] * float(counts[7]) * next(queue) + 0 * next(endless)

    report = mt.check(function(step), ROWS)
    assert (records[7], counts[7], list(queue)) == ({"seen": 0}, 0, [1, 2, 3])
    assert any("not put back: an iterator (generator)." in sentence for sentence in report.assumptions)
