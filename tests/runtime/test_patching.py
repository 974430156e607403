"""Patches hold while anyone needs them, and the originals always come back."""

import itertools
import math
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import metatensor as mt
from metatensor.numpy import function as numpy_function
from metatensor.runtime import patching
from metatensor.runtime.errors import InternalError
from metatensor.runtime.patching import Patch, Patcher, caller_of_patch, replace, unpatched
from metatensor.torch import fake_mode
from metatensor.torch import function as torch_function

SPEC = mt.spec("f32[n, 4]")
MARKS = {"numpy": numpy_function, "torch": torch_function}


def tagging(owner, tag, setup=None):
    """A patcher under which `owner.tags()` has one more tag."""
    return Patcher([Patch.made_by(owner, "tags", lambda covered: lambda: [*covered(), tag])], setup)


@pytest.mark.parametrize("exits", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("entries", ["aab", "aba", "baa"])
def test_blocks_overlap_in_any_order(entries, exits):
    owner = SimpleNamespace(tags=list)
    patchers = {tag: tagging(owner, tag) for tag in "ab"}
    blocks = {position: ExitStack() for position in range(3)}
    for position, tag in enumerate(entries):
        blocks[position].enter_context(patchers[tag].applied())
    for position in exits:
        assert sorted(owner.tags()) == sorted({entries[each] for each in blocks})
        assert unpatched(owner, "tags") is list
        blocks.pop(position).close()
    assert owner.tags is list


def test_what_an_owner_did_not_have_is_deleted_again():
    class Base:
        def inherited(self):
            pass

    class Child(Base):
        static = staticmethod(len)

    before, table = dict(vars(Child)), {"old": None}
    patches = [Patch.fixed(Child, name, 1) for name in ("inherited", "static", "new")]
    with Patcher([*patches, Patch.fixed(table, "old", 1), Patch.fixed(table, "new", 1)]).applied():
        assert (Child.inherited, Child.static, Child.new, table) == (1, 1, 1, {"old": 1, "new": 1})
    assert dict(vars(Child)) == before and table == {"old": None}


@pytest.mark.parametrize("scope", ["trace", "process"])
def test_both_scopes_pass_the_original_first_for_any_kind_of_method(scope):
    class Base:
        plain, static, of_class = lambda self, x: (self, x), staticmethod(lambda x: x), classmethod(lambda *args: args)

    class Child(Base):
        pass

    def noting(original, *args):
        return (lambda: caller_of_patch().f_code.co_name)(), original(*args)

    def calls(item):
        return item.plain(1), item.static(2), item.of_class(3)

    item, patches = Child(), [Patch(Child, name, noting) for name in ("plain", "static", "of_class")]
    expected = tuple(("calls", result) for result in calls(item))
    with Patcher(patches if scope == "trace" else []).applied():
        for patch in patches if scope == "process" else []:
            replace(patch.owner, patch.name, patch.function)
        assert calls(item) == expected
    assert (calls(item) == expected) is (scope == "process")


def test_the_users_own_function_in_numpys_place_stays(monkeypatch):
    monkeypatch.setattr(np, "hanning", lambda size: np.ones(size, "f4"))
    program = mt.trace(numpy_function(lambda x: x + np.hanning(4)), SPEC)
    assert program.run(np.ones((1, 4), "f4")).tolist() == [[2] * 4]


def test_additions_last_until_the_last_user_leaves():
    events, table, patcher = [], {}, Patcher()

    def setup(undo):
        events.append("set up")
        undo.callback(lambda: events.append(f"undone with {table}"))

    def add():
        patcher.add([Patch.fixed(table, "name", 1)])
        patcher.add_setup(setup)

    add()
    assert not events and not table
    with patcher.applied():
        for _ in range(2):
            with patcher.applied():
                add()
        assert events == ["set up"] and table == {"name": 1}
    assert events == ["set up", "undone with {'name': 1}"] and not table


def test_a_setup_that_fails_leaves_nothing_behind():
    owner = SimpleNamespace(tags=list)
    with pytest.raises(InternalError, match="ZeroDivisionError"), tagging(owner, "a", lambda undo: 1 / 0).applied():
        pytest.fail("the block must not run")
    assert owner.tags is list


@pytest.mark.parametrize("is_shared", [False, True])
def test_an_interruption_at_any_call_restores_the_original(is_shared):
    owner = SimpleNamespace(tags=list)
    patcher = tagging(owner, "a")

    def is_interrupted_at(event_number):
        events = itertools.count()

        def interrupt(frame, event, callee):
            # Python delivers signals as a function starts and after one returns.
            is_ours = frame.f_code.co_filename == patching.__file__ and frame.f_code.co_name != "applied"
            # Python 3.14 shows a lock's `__enter__` as a call. `runtime.interrupts` holds a signal back there.
            is_ours &= getattr(callee, "__name__", None) != "__enter__"
            if is_ours and event in ("call", "return", "c_return") and next(events) == event_number:
                raise KeyboardInterrupt

        previous = sys.getprofile()
        sys.setprofile(interrupt)
        try:
            with patcher.applied():
                assert "a" in owner.tags()
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(previous)
        return False

    with ExitStack() as others:
        if is_shared:
            others.enter_context(tagging(owner, "b").applied())
        expected, count = owner.tags(), 0
        while is_interrupted_at(count):
            assert owner.tags() == expected
            count += 1
    assert count > 20 and owner.tags is list


def test_threads_always_see_their_own_patches():
    owner = SimpleNamespace(tags=list)
    patchers = {tag: tagging(owner, tag) for tag in "ab"}

    def counts(tag):
        seen = set()
        for _ in range(2000):
            with patchers[tag].applied():
                seen.add(owner.tags().count(tag))
        return seen

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(counts, "abab")) == [{1}] * 4
    finally:
        sys.setswitchinterval(interval)
    assert owner.tags is list


def scaled(x):
    """It is traced for all sizes only if its front end's `math.sqrt` is in force."""
    return x * math.sqrt(x.shape[0])


def assert_is_general(program):
    assert program.holds(n=9) and program.holds(n=16)
    np.testing.assert_allclose(program.run(np.ones((9, 4), "float32")), np.full((9, 4), 3))


@pytest.mark.parametrize("first_leaves_first", [False, True])
@pytest.mark.parametrize(("first", "second"), list(itertools.product(MARKS, repeat=2)))
def test_traces_of_both_front_ends_overlap_in_threads(first, second, first_leaves_first):
    originals = math.sqrt, np.zeros, torch.tensor

    def start(pool, frontend):
        entered, may_leave = threading.Event(), threading.Event()

        def waiting(x):
            entered.set()
            assert may_leave.wait(60)
            return scaled(x)

        future = pool.submit(mt.trace, MARKS[frontend](waiting), SPEC)
        assert entered.wait(60)
        return may_leave, future

    with ThreadPoolExecutor(2) as pool:
        traces, programs = [start(pool, first), start(pool, second)], []
        for may_leave, future in traces if first_leaves_first else reversed(traces):
            may_leave.set()
            programs.append(future.result())
    assert (math.sqrt, np.zeros, torch.tensor) == originals
    for program in programs:
        assert_is_general(program)


@pytest.mark.parametrize(("outer", "inner"), list(itertools.permutations(MARKS)))
def test_traces_of_both_front_ends_nest(outer, inner):
    original, programs = math.sqrt, []

    def nesting(x):
        programs.append(mt.trace(MARKS[inner](scaled), SPEC))
        return scaled(x)

    programs.append(mt.trace(MARKS[outer](nesting), SPEC))
    assert math.sqrt is original and len(programs) == 2
    for program in programs:
        assert_is_general(program)


def test_pytorchs_classes_get_no_copies_of_what_they_inherit():
    with fake_mode():
        assert "__format__" in vars(torch.SymInt)
    assert not {"__format__", "__divmod__", "sqrt"} & vars(torch.SymInt).keys()
