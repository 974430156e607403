"""Comparisons of one case with eager. Each gives the difference, "" for none, or None if it does not apply."""

import re
from dataclasses import replace

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import metatensor as mt
from metatensor.core.tape import Value, allocate
from metatensor.executors.arrays import to_numpy
from metatensor.symbolic import Kind, Substitution, Term
from metatensor.symbolic.witness import NoWitness, find_witness
from metatensor.tensor.tensor import wrap
from metatensor.torch import function
from metatensor.torch.engine.conversion import layout_of

from .cases import tensors_in

# Relative and absolute, the latter in units of the largest expected value.
TOLERANCES = {2: (3e-2, 2e-2), 4: (1e-3, 1e-4), 8: (1e-6, 1e-7), 1: (0.3, 0.1)}


def eager(case):
    """The copy of the case that ran, and its result or exception."""
    own = case.copied()
    try:
        return own, own()
    except Exception as error:
        return own, error


def trace(case, inputs=None):
    """A program that returns the result and the arguments, whose layouts a call may change."""
    distinct = case.distinct_tensors

    def call(*tensors):
        tensors = [new.requires_grad_(old.requires_grad) for new, old in zip(tensors, distinct)]
        return case.with_tensors(tensors)(), tensors

    return mt.trace(function(call), *(distinct if inputs is None else inputs))


def describe(error):
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:160]}"


def summary(shape, dtype, strides, alias):
    """What must agree. An axis of size 1, or any axis of an empty tensor, may have any stride."""
    kept = [stride if size > 1 and 0 not in shape else None for size, stride in zip(shape, strides)]
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}/{kept}" + ("" if alias is None else f" of {alias}")


def real_summaries(result, inputs):
    storages = [each.untyped_storage()._cdata for each in inputs]

    def one(tensor):
        key = tensor.untyped_storage()._cdata
        return summary(tensor.shape, tensor.dtype, tensor.stride(), storages.index(key) if key in storages else None)

    return [one(each) for each in tensors_in((result, inputs))]


def traced_summaries(program, sizes):
    at_sizes = Substitution(sizes)
    storages = [value.storage for value in program._graph.result[1]]

    def one(value):
        layout = value.layout.map_sizes(at_sizes)
        alias = storages.index(value.storage) if value.storage in storages else None
        return summary(layout.shape, layout.dtype, layout.strides, alias)

    return [one(leaf) for leaf in tree_leaves(program._graph.result) if isinstance(leaf, Value)]


def difference(expected, got):
    if len(expected) != len(got):
        return f"eager gives {len(expected)} tensors, we give {len(got)}"
    unequal = [(theirs, ours) for theirs, ours in zip(expected, got) if theirs != ours]
    if not unequal:
        return ""
    only_strides = all(_without_strides(theirs) == _without_strides(ours) for theirs, ours in unequal)
    theirs, ours = unequal[0]
    return f"{'only strides differ: ' if only_strides else ''}eager gives {theirs}, we give {ours}"


def _without_strides(text):
    return re.sub(r"/\[.*\]", "", text)


def is_dense(result):
    return all(each.layout == torch.strided and not each.is_quantized for each in tensors_in(result))


def separate(case):
    """A program's inputs share no storage."""
    return case.map(lambda each: replace(case, args=(each,), kwargs={}).copied().args[0])


def with_data_sizes(graph, result):
    """The witness, with each size that values decide set to what eager found, if that is within its limits."""
    sizes = dict(graph.witness)
    values = [leaf for leaf in tree_leaves(graph.result[0]) if isinstance(leaf, Value)]
    for value, real in zip(values, tensors_in(result)):
        for size, actual in zip(value.layout.shape, real.shape):
            if isinstance(size, mt.Dim) and size.symbol.from_data:
                low, high = map(Substitution(sizes), graph.value_ranges[size.name])
                if (low is None or low <= actual) and (high is None or actual <= high):
                    sizes[size.name] = actual
    return sizes


def layouts(case):
    own, result = eager(separate(case))
    if isinstance(result, Exception) or not is_dense(result):
        return None
    try:
        program = trace(case)
    except Exception as error:
        return describe(error)
    expected = real_summaries(result, own.distinct_tensors)
    return difference(expected, traced_summaries(program, with_data_sizes(program._graph, result)))


def rejection(case):
    """Here tensors keep sharing storage, since overlap is a reason to refuse."""
    from metatensor.torch import fake_mode

    _, expected = eager(case)
    if not isinstance(expected, Exception):
        return None
    try:
        with fake_mode() as mode:
            case.map(mode.fake)()
    except Exception as error:
        is_refusal = not isinstance(error, mt.UnsupportedOpError | mt.UndecidedError)
        return "" if is_refusal and isinstance(error, type(expected)) else f"{describe(error)} for {describe(expected)}"
    return f"accepted, but eager raises {describe(expected)}"


def values(case):
    own, result = eager(separate(case))
    if isinstance(result, Exception) or not is_dense(result):
        return None
    try:
        got = trace(case).run(*[to_numpy(each) for each in separate(case).distinct_tensors], seed=0)
    except Exception as error:
        return describe(error)
    if not case.compares_values:
        return ""
    expected = tree_leaves((result, own.distinct_tensors))
    if len(expected) != len(tree_leaves(got)):
        return f"eager gives {len(expected)} results, we give {len(tree_leaves(got))}"
    for position, (theirs, ours) in enumerate(zip(expected, tree_leaves(got))):
        if found := value_difference(theirs, ours):
            return f"result {position}: {found}"
    return ""


def value_difference(expected, got):
    if not isinstance(expected, torch.Tensor | int | float | complex):
        return ""
    expected, got = (
        np.asarray(to_numpy(expected) if isinstance(expected, torch.Tensor) else expected),
        np.asarray(got),
    )
    if expected.shape != got.shape:
        return f"eager gives shape {expected.shape}, we give {got.shape}"
    if expected.dtype.kind in "biu":
        close = expected == got
    else:
        is_complex = "complex" in expected.dtype.name
        relative, absolute = TOLERANCES[expected.itemsize // (2 if is_complex else 1)]
        expected, got = (each.astype(complex if is_complex else float) for each in (expected, got))
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        close = np.isclose(got, expected, relative, absolute * scale, equal_nan=True)
    if close.all():
        return ""
    expected, got = expected[~close], got[~close]
    gap = np.abs(expected.astype(complex) - got.astype(complex)).max()
    return f"{len(got)} elements differ by up to {gap:.3g}: eager gives {expected[:3]}, we give {got[:3]}"


def with_backward(case, keeps_results=False):
    """The case whose results are the gradients of this one's, or None if nothing is differentiable."""
    wanted = [index for index, each in enumerate(case.distinct_tensors) if each.requires_grad]

    def gradients(*args, **kwargs):
        call = replace(case, args=args, kwargs=kwargs)
        outputs = [each for each in tensors_in(call()) if each.requires_grad]
        seeds = [torch.arange(each.numel()).sin().to(each.dtype).view(each.shape) for each in outputs]
        leaves = [call.distinct_tensors[i] for i in wanted]
        return outputs * keeps_results, torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)

    return replace(case, function=gradients) if wanted else None


def symbolic_inputs(case):
    """MetaTensors with a symbol for each distinct size above 1, and the sizes that the symbols stand for."""
    sizes = {f"s{size}": size for each in case.distinct_tensors for size in each.shape if size > 1}

    def convert(tensor):
        from metatensor.core.layout import dense_strides

        shape = [mt.Dim(f"s{size}", example=size) if size > 1 else size for size in tensor.shape]
        layout = layout_of(tensor).viewed(shape, dense_strides(shape, memory_order(tensor)), 0)
        return wrap(allocate(layout.replace(conj=False, neg=False)))

    return [convert(each) for each in case.distinct_tensors], sizes


def memory_order(tensor):
    return sorted(range(tensor.ndim), key=lambda axis: -tensor.stride(axis))


def resized(tensor, sizes):
    """The tensor's elements repeated to fill other sizes, without gaps and with its order of axes."""
    grown = tensor.detach()
    for axis, size in enumerate(tensor.shape):
        if size > 1:
            grown = grown.movedim(axis, 0)[torch.arange(sizes[f"s{size}"]) % size].movedim(0, axis)
    made = torch.empty_permuted(grown.shape, memory_order(tensor), dtype=grown.dtype).copy_(grown)
    return made.requires_grad_(tensor.requires_grad)


def other_sizes(program, sizes):
    """The sample's own sizes, then larger, smaller and degenerate ones that meet the constraints."""
    tests = [each.test for each in program._graph.size_conditions]
    starts = [
        sizes,
        {name: size + 1 + index for index, (name, size) in enumerate(sizes.items())},
        {name: 2 * size for name, size in sizes.items()},
        {name: size - 1 for name, size in sizes.items()},
        *[{**sizes, name: 1} for name in list(sizes)[:3]],
    ]
    found = [find_witness(tests, program._graph.symbols, start, seconds=0) for start in starts]
    distinct = {tuple(each[name] for name in sizes) for each in found if not isinstance(each, NoWitness)}
    return [dict(zip(sizes, each)) for each in sorted(distinct)]


def _symbolic_trace(case):
    inputs, sizes = symbolic_inputs(case)
    _, result = eager(case.map(lambda each: resized(each, sizes)))
    if not sizes or isinstance(result, Exception) or not is_dense(result):
        return None, sizes
    try:
        return trace(case, inputs), sizes
    except Exception as error:
        return error, sizes


def free_sizes(case):
    program, _ = _symbolic_trace(case)
    if program is None or isinstance(program, Exception):
        return program and describe(program)
    return next((f"pins {each.test}" for each in program._graph.size_conditions if each.kind is Kind.PIN), "")


def formulas(case):
    """Where the constraints hold, eager must work and give the formulas' layouts."""
    program, sizes = _symbolic_trace(case)
    if program is None or isinstance(program, Exception):
        return None
    for point in other_sizes(program, sizes):
        own, result = eager(case.map(lambda each, point=point: resized(each, point)))
        if isinstance(result, Exception):
            if _blames_values(result) or any(each.reads_values for each in program._graph.conditions):
                continue
            return f"at {point} the constraints {program.constraints} hold, but eager raises {describe(result)}"
        at_point = with_data_sizes(replace(program._graph, witness={**program._graph.witness, **point}), result)
        if any(each.kind is Kind.VALUE for each in program._graph.conditions) or _has_hidden_data_sizes(program):
            continue
        expected, got = real_summaries(result, own.distinct_tensors), traced_summaries(program, at_point)
        if not all(Substitution(at_point)(choice) is True for choice in program.layout_choices):
            expected, got = ([text.partition("/")[0] for text in each] for each in (expected, got))
        if found := difference(expected, got):
            return f"at {point} {found}"
    return ""


def _has_hidden_data_sizes(program):
    """Whether a result depends on a value that no result's axis shows by itself."""
    layouts = [leaf.layout for leaf in tree_leaves(program._graph.result[0]) if isinstance(leaf, Value)]
    shown = {size.symbol for layout in layouts for size in layout.shape if isinstance(size, mt.Dim)}
    terms = [size for layout in layouts for size in layout.shape if isinstance(size, Term)]
    return any(each.from_data and each not in shown for term in terms for each in term.symbols)


def _blames_values(error):
    """Resizing repeats elements, which makes matrices singular and sends indices out of range."""
    about_values = (
        "out of bounds",
        "out of range",
        "Class values",
        "pivots",
        "offsets",
        "sorter",
        "Expected idx",
        "Pivots given",
        "DATA bounds",
        "valid range",
        "input_lengths",
        "allocated size",
        "segment_",
        "is zero and using it",
    )
    is_axis_error = "Dimension out of range" in str(error)
    return isinstance(error, torch.linalg.LinAlgError) or (
        any(each in str(error) for each in about_values) and not is_axis_error
    )
