"""When the function is traced again, and when not."""

import pytest

import metatensor as mt


def counted(function):
    def model(x):
        model.calls += 1
        return function(x)

    model.calls = 0
    return model


def test_results_trace_only_for_sizes_on_a_path_that_they_lack():
    model = counted(lambda x: x.repeat(10) if x.shape[0] > 100 else x + 1)
    program = mt.trace(model, mt.spec("f32[n]"))
    memory = mt.Memory(program)
    assert (memory.at(n=100).peak, model.calls) == (800, 1)
    assert (memory.at(n=101).peak, memory.at(n=200).peak, model.calls) == (4444, 8800, 2)
    assert (memory.largest("n", 44_000), model.calls) == (1000, 2)


def test_a_trace_backs_out_of_branches_that_fail():
    def model(x):
        if x.shape[0] < 100 or x.shape[0] < 200:
            raise ValueError("too short")
        return x

    program = mt.trace(model, mt.spec("f32[n]"))
    assert [program.holds(n=n) for n in (199, 200)] == [False, True]


def test_a_trace_gives_up_with_the_first_error():
    def fails(x):
        length = 1
        while x.shape[0] > length:
            length += 1
        raise ValueError(f"trace {model.calls}")

    model = counted(fails)
    with pytest.raises(ValueError, match="trace 1"):
        mt.trace(model, mt.spec("f32[n]"))
    assert 1 < model.calls <= 10
