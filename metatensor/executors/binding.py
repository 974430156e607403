"""Matching the arrays of a run to a program's inputs, and reading the sizes off them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..graph.aliasing import stride_dependent_inputs
from ..graph.graph import Graph, GraphInput, Role
from ..graph.sparse import SHAPE_PARTS
from ..graph.structure import ATOMS, is_loaded_instance, join
from ..runtime.errors import RunError
from ..symbolic import Dim, Substitution, Truth, symbols_of
from ..symbolic.sizes import admits
from ..symbolic.witness import NoWitness, find_witness
from .arrays import dtype_of, is_ndarray, is_torch_tensor, numpy_dtype
from .sparse import as_jagged_array, as_sparse_array

# Among a graph's assumptions, it says that the values depend on the inputs' strides.
READS_IN_MEMORY_ORDER = 'order="K" and order="A" take the inputs to lie in memory as they were traced'


def match_inputs(graph: Graph, arrays: Sequence[Any], by_name: Mapping[str, Any]) -> dict[GraphInput, Any]:
    inputs = {given.name: given for given in graph.user_inputs}
    by_position = _flattened("", arrays)
    for traced, (given, _) in zip(inputs, by_position):
        _require_same_layout(traced, given)
    positional = [array for _, array in by_position]
    expected = f"the inputs are: {', '.join(inputs) or 'none'}"
    if len(positional) > len(inputs):
        raise RunError(f"{len(positional)} arrays are too many; {expected}")
    matched = dict(zip(inputs.values(), positional))
    for name, array in _flattened("", by_name):
        if name not in inputs:
            raise RunError(f"there is no input named {name!r}; {expected}")
        if inputs[name] in matched:
            raise RunError(f"the input {name} is given twice")
        matched[inputs[name]] = array
    if len(matched) < len(inputs):
        empty = tuple(f"{name}." for name, tree in by_name.items() if not arrays_in(tree))
        matched |= _empty_arrays([given for name, given in inputs.items() if name.startswith(empty)], matched)
    if missing := [name for name, given in inputs.items() if given not in matched]:
        raise RunError(f"no array for {', '.join(missing)}; {expected}")
    return matched


def _empty_arrays(wanted: Sequence[GraphInput], matched: Mapping[GraphInput, Any]) -> dict[GraphInput, Any]:
    """Arrays without elements for the tensors of an argument that holds none, as a decoder's first cache does.

    A tensor gets one if it has a size that may be 0, and the other inputs show the rest of its sizes.
    """
    import numpy

    axes = [pair for given, array in matched.items() for pair in zip(given.value.shape, array.shape)]
    at_sizes = Substitution({size.name: int(actual) for size, actual in axes if isinstance(size, Dim)})
    arrays = {}
    for given in wanted:
        shape = [at_sizes(size) for size in given.value.shape]
        shape = [0 if isinstance(size, Dim) and admits(size.symbol, 0) else size for size in shape]
        if given not in matched and all(isinstance(size, int) for size in shape) and 0 in shape:
            arrays[given] = numpy.empty(shape, numpy_dtype(given.value.dtype))
    return arrays


def _require_same_layout(traced: str, given: str) -> None:
    """Refuse an input of another sparse layout than was traced. The name of its first part tells the layout."""
    name, _, own = traced.rpartition(".")
    layouts = [
        part.removesuffix("_shape").replace("_", " ") if part in SHAPE_PARTS else "dense"
        for part in (own, given.rpartition(".")[2])
    ]
    if layouts[0] != layouts[1]:
        culprit = traced if layouts[0] == "dense" else name
        raise RunError(f"{culprit} was traced as a {layouts[0]} tensor, but is a {layouts[1]} one")


def options_that_are_inputs(graph: Graph, arrays: Sequence[Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `run`, such as `weights`, that hold an input of that name which was not given by position."""
    missing = {given.name for given in graph.user_inputs[len(_flattened("", arrays)) :]}
    if not any(name.startswith(tuple(options)) for name in missing):
        return {}
    return {
        option: value
        for option, value in options.items()
        if missing.intersection(name for name, _ in _flattened("", {option: value}))
    }


def arrays_in(tree: Any) -> list[Any]:
    """The arrays among a run's arguments."""
    return [array for _, array in _flattened("", tree)]


def _flattened(path: str, tree: Any) -> list[tuple[str, Any]]:
    """List the arrays in a tree with their paths. They may come nested as the traced arguments were."""
    items: list[tuple[Any, Any]]
    if is_ndarray(tree):
        return [(path, tree)]
    if type(tree) in ATOMS:
        return []
    if (sparse := as_sparse_array(tree)) is not None:
        import numpy

        items = [(sparse.shape_part, numpy.empty((*sparse.shape, 0), "uint8")), *sparse.parts.items()]
    elif (jagged := as_jagged_array(tree)) is not None:
        items = list(jagged.parts.items())
    elif isinstance(tree, Mapping):
        items = list(tree.items())
    elif isinstance(tree, list | tuple):
        items = list(zip(getattr(tree, "_fields", range(len(tree))), tree))
    elif hasattr(tree, "__dataclass_fields__") and not hasattr(tree, "__array__"):
        items = [(name, getattr(tree, name)) for name in tree.__dataclass_fields__]
    elif any(is_loaded_instance(tree, "transformers.cache_utils", name) for name in ("Cache", "CacheLayerMixin")):
        items = list(vars(tree).items())
    else:
        return [(path, tree)] if hasattr(tree, "shape") and hasattr(tree, "dtype") else []
    return [found for name, item in items for found in _flattened(join(path, name), item)]


def require_dtype_and_rank(given: GraphInput, array: Any) -> None:
    layout = given.value.layout
    if len(array.shape) != layout.ndim or dtype_of(array) is not layout.dtype:
        raise RunError(f"{given.name} must be {layout}, but is {dtype_of(array)}{list(array.shape)}")


def require_traced_order(graph: Graph, arrays: Mapping[GraphInput, Any], sizes: Mapping[str, int]) -> None:
    """A run lays its inputs out as traced. Refuse other strides where eager's values would depend on them."""
    dependent, reads_in_order = stride_dependent_inputs(graph), READS_IN_MEMORY_ORDER in graph.memory.assumptions
    if not dependent and not reads_in_order:
        return
    for given, array in arrays.items():
        if given.role is not Role.INPUT or not (is_ndarray(array) or is_torch_tensor(array)) or 0 in array.shape:
            continue
        traced = list(map(Substitution(dict(sizes)), given.value.layout.strides))
        real: Any = array
        actual = real.stride() if is_torch_tensor(array) else [step / real.itemsize for step in real.strides]
        axes = [axis for axis, size in enumerate(array.shape) if size > 1]
        if given.value.storage in dependent and any(actual[axis] != traced[axis] for axis in axes):
            raise RunError(
                f"the result depends on the strides of {given.name}, as by a write through reshape, and they are not "
                "the traced ones; pass a contiguous copy, or trace with this array"
            )
        axes = [axis for axis in axes if actual[axis] and reads_in_order]
        if sorted(axes, key=lambda axis: abs(actual[axis])) != sorted(axes, key=lambda axis: abs(traced[axis])):
            raise RunError(f"{READS_IN_MEMORY_ORDER}, but {given.name} does not; trace with an array of its order")


def bind_sizes(graph: Graph, arrays: Mapping[GraphInput, Any]) -> dict[str, int]:
    axes = []
    for given, array in arrays.items():
        require_dtype_and_rank(given, array)
        axes += [(given, *pair) for pair in enumerate(zip(given.value.layout.shape, array.shape))]
    sizes: dict[str, int] = {}
    for _, _, (size, actual) in axes:
        if isinstance(size, Dim):
            sizes.setdefault(size.name, int(actual))
    _solve_formulas(graph, [size == actual for _, _, (size, actual) in axes], sizes)
    at_sizes = Substitution(sizes)
    for given, axis, (size, actual) in axes:
        if (expected := at_sizes(size)) != actual:
            formula = f"{size} = {expected}" if symbols_of(size) else size
            raise RunError(f"axis {axis} of {given.name} must be {formula}, but is {actual}")
    return sizes


def _solve_formulas(graph: Graph, equations: list[Truth], sizes: dict[str, int]) -> None:
    """Find the sizes that no axis shows by itself, such as `n` from an axis of `2*n + 1`."""
    for name in graph.size_names:
        if name in sizes:
            continue
        # A size that a branch fixed may have left the inputs altogether.
        tests = [*equations, *[condition.test for condition in graph.size_conditions]]
        tests = [test for test in tests if name in {symbol.name for symbol in symbols_of(test)}]
        found = find_witness(tests, graph.symbols, sizes, fixed=sizes)
        if isinstance(found, NoWitness):
            raise RunError(f"no value of {name} fits the shapes of the inputs")
        other = find_witness([*tests, Dim(name, min=0) != found[name]], graph.symbols, sizes, fixed=sizes)
        if other is not NoWitness.IMPOSSIBLE:
            raise RunError(f"the shapes of the inputs do not determine {name}")
        sizes[name] = found[name]
