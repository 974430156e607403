"""Matching a checkpoint's arrays to a program's weights."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from ..core.tape import Storage
from ..graph.graph import Graph, GraphInput, Role
from ..graph.recipes import CheckpointFormat, Operation, Recipe, RecipeStep, sources_of
from ..runtime.errors import RunError
from ..runtime.locations import warn_caller
from .arrays import dtype_of, to_numpy
from .checkpoints import first_few, has_config_beside, read_weights

# TensorFlow's names for a normalisation's parameters, and those of PyTorch's first `weight_norm`.
_OLD_SUFFIXES = {
    ".gamma": ".weight",
    ".beta": ".bias",
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}


class Checkpoint:
    """The user's weights, and the formats in which the model's library may have saved them."""

    def __init__(self, source: object, formats: Sequence[CheckpointFormat]) -> None:
        self._arrays = read_weights(source)
        # The first wins where the names fit several, as when a format only reorders a weight's rows.
        self._formats = [*formats, {}] if has_config_beside(source) else [{}, *formats]

    def detach(self) -> None:
        """Copy the arrays, so that nothing that happens to their file or their owner shows in them."""
        copies: dict[Hashable, tuple[Any, Any]] = {}
        arrays = dict(self._arrays)
        for name, given in arrays.items():
            if hasattr(given, "shape"):
                # Tied weights share one copy. The original is kept beside it so that its address is not reused.
                array = to_numpy(given)
                place = array.ctypes.data, array.shape, array.strides, array.dtype
                if place not in copies:
                    copies[place] = array, array.copy("K")
                arrays[name] = copies[place][1]
        self._arrays = arrays

    def match(self, graph: Graph, needed: Collection[Storage]) -> dict[GraphInput, Any]:
        """The array for each needed weight. It warns of arrays that the model has no place for."""
        weights = [given for given in graph.inputs if given.role is not Role.INPUT]
        names = [name for given in weights for name in given.names]
        reading = max(
            (_Reading(self._arrays, form, names) for form in self._formats), key=lambda reading: len(reading.used)
        )
        unused = [key for key in self._arrays if key not in reading.used]
        scales = [key for key in unused if "scale" in key.rpartition(".")[2]]
        matched, missing = {}, []
        for given in weights:
            if given.value.storage not in needed:
                continue
            array = reading.array_for(given)
            if array is None:
                if given.role is Role.PARAMETER:
                    missing += reading.lacking(given.name)
                continue
            matched[given] = array
            if scales and (dtype := dtype_of(array).name).startswith("float8"):
                raise RunError(
                    f"the weight {given.name} is quantised to {dtype}, and the model has no place for the "
                    f"checkpoint's scales ({first_few(scales)}); multiply them in first"
                )
        if missing:
            raise RunError(f"the weights lack {first_few(dict.fromkeys(missing))}")
        if unused:
            warn_caller(f"the model has no place for these weights, so they are not used: {first_few(unused)}")
        return matched


class _Reading:
    """A checkpoint's arrays, taken to be in one format."""

    def __init__(self, arrays: Mapping[str, Any], recipes: CheckpointFormat, names: Sequence[str]) -> None:
        self._arrays, self._recipes = arrays, recipes
        ours = frozenset(source for name in names for source in sources_of(recipes.get(name, name)))
        self._keys = _renamed(ours, tuple(arrays))
        chosen = [recipe for name in names if (recipe := next(self._possible(name), None))]
        self.used = {self._keys[source] for recipe in chosen for source in sources_of(recipe)}

    def lacking(self, name: str) -> list[str]:
        return [key for key in sources_of(self._recipes.get(name, name)) if key not in self._keys]

    def array_for(self, given: GraphInput) -> Any:
        """The checkpoint's array for a weight, put together by its recipe. None if the checkpoint lacks it."""
        layout, misfits = given.value.layout, []
        for recipe in [recipe for name in given.names for recipe in self._possible(name)]:
            keys = first_few(dict.fromkeys(self._keys[name] for name in sources_of(recipe)))
            try:
                array = self._made(recipe)
            except (ValueError, TypeError, IndexError) as error:
                misfits.append(f"the weights {keys} do not make up {given.name}, which is {layout}: {error}")
                continue
            if not hasattr(array, "shape"):
                raise RunError(f"the weight {keys} is a {type(array).__name__}, not an array")
            dtype = dtype_of(array)
            # Floats of another precision are cast, as `load_state_dict` does.
            if tuple(array.shape) == layout.shape and dtype.category == layout.dtype.category:
                return array
            what = keys if isinstance(recipe, str) else f"{given.name}, made of {keys},"
            misfits.append(f"the weight {what} must be {layout}, but is {dtype}{list(array.shape)}")
        if misfits:
            raise RunError(misfits[0])
        return None

    def _possible(self, name: str) -> Iterator[Recipe]:
        """The format's recipe, and then the weight's own name, as far as the checkpoint has their arrays."""
        for recipe in [self._recipes[name], name] if name in self._recipes else [name]:
            if all(key in self._keys for key in sources_of(recipe)):
                yield recipe

    def _made(self, recipe: Recipe) -> Any:
        if isinstance(recipe, str):
            return self._arrays[self._keys[recipe]]
        return _carried_out(recipe, [to_numpy(self._made(operand)) for operand in recipe.operands])


def _carried_out(step: RecipeStep, operands: Sequence[Any]) -> Any:
    import numpy

    match step.operation:
        case Operation.CONCATENATE:
            return numpy.concatenate(operands, step.numbers[0])
        case Operation.STACK:
            return numpy.stack(operands, step.numbers[0])
        case Operation.PERMUTE:
            return operands[0].transpose(step.numbers)
        case Operation.RESHAPE:
            return operands[0].reshape(step.numbers)
        case Operation.SLICE:
            axis, length, start, end = step.numbers
            if operands[0].shape[axis] != length:
                raise ValueError(f"axis {axis} has {operands[0].shape[axis]} entries, not {length}")
            return numpy.split(operands[0], [start, end], axis)[1]


@lru_cache(8)
def _renamed(ours: frozenset[str], keys: tuple[str, ...]) -> Mapping[str, str]:
    """The checkpoint's name for each of ours. A model with a head and its bare body differ by one leading name."""
    modern = {}
    for key in keys:
        stem, dot, last = key.rpartition(".")
        modern[stem + _OLD_SUFFIXES.get(dot + last, dot + last)] = key
    modern |= {key: key for key in keys}
    readings = [modern]
    readings += [
        {f"{head}.{name}": key for name, key in modern.items()}
        for head in sorted({name.partition(".")[0] for name in ours})
    ]
    readings += [
        {name.removeprefix(f"{head}."): key for name, key in modern.items()}
        for head in sorted({name.partition(".")[0] for name in modern})[:64]
    ]
    return max(readings, key=lambda reading: len(ours & reading.keys())) | modern
