"""Declaring a tensor: from a shape, or from text such as `float32[batch, 8]@cuda`."""

from __future__ import annotations

import re
from collections.abc import Callable

from ..core.devices import CPU, as_device
from ..core.dtypes import as_dtype
from ..core.layout import Layout, contiguous
from ..core.registry import find
from ..core.tape import allocate
from ..executors.arrays import to_numpy
from ..executors.sources import ArraySource
from ..symbolic import Dim, Size, SpecError, Substitution, bounds
from ..symbolic.parsing import Reader
from ..symbolic.witness import NoWitness, find_witness
from ..tracing.dispatch import current
from .aliases import RealArray
from .creation import register_with_einops
from .tensor import MetaTensor, wrap

_CLOSERS = {"[": "]", "(": ")"}
_DTYPE = re.compile(r"\s*[\w.]+")


def parse_layout(text: str, size_named: Callable[[str], Size] = Dim) -> Layout:
    """The contiguous layout that a spec describes. `size_named` says what each name in it stands for."""
    if not isinstance(text, str):
        raise SpecError(f"a spec is text such as 'float32[batch, 8]', not a {type(text).__name__}")
    reader = Reader(text, "spec", size_named)
    start, word = reader.start, _DTYPE.match(text)
    if word is None or word[0].strip().isdecimal():
        reader.unexpected("a dtype, as in float32[batch, 8]")
    try:
        dtype = as_dtype(word[0].strip())
    except SpecError as error:
        reader.fail(str(error), start)
    while reader.token and reader.start < word.end():
        reader.advance()
    opener = reader.accept(*_CLOSERS)
    if opener is None:
        reader.unexpected("'[' and the sizes, as in float32[batch, 8]")
    shape = []
    while not reader.accept(_CLOSERS[opener]):
        start, size = reader.start, reader.size()
        if bounds(size)[1] < 0:
            reader.fail("a size cannot be negative", start)
        shape.append(size)
        if reader.token != _CLOSERS[opener]:
            reader.expect(",", f"',' or '{_CLOSERS[opener]}'")
    device = CPU
    if reader.accept("@"):
        try:
            device = as_device(text[reader.start :])
        except SpecError as error:
            reader.fail(str(error))
    elif reader.token:
        reader.unexpected("'@' and a device, or the end")
    return contiguous(shape, dtype, device)


def spec(text: str, example: RealArray | None = None) -> MetaTensor:
    """A tensor described by text: `dtype[sizes]` and perhaps `@device`.

    `example` is a real array that fits the description. A trace follows its sizes and its values.
    """
    return declared(parse_layout(text), example)


def declared(layout: Layout, example: RealArray | None = None) -> MetaTensor:
    """A tensor with this layout that no operator made, as a trace's inputs are."""
    register_with_einops()
    # Loads the rules, so that the first trace is as fast as later ones.
    find("clone")
    return wrap(allocate(layout, current().tape, None if example is None else _example_source(layout, example)))


def _example_source(layout: Layout, example: RealArray) -> ArraySource:
    array = to_numpy(example)
    misfit = SpecError(f"the example is {array.dtype.name}{list(array.shape)}, which does not fit {layout}")
    if array.ndim != layout.ndim or as_dtype(array.dtype.name).category > layout.dtype.category:
        raise misfit
    axes = list(zip(layout.shape, array.shape))
    symbols = {symbol.name: symbol for symbol in layout.symbols}
    plain = {size.name: actual for size, actual in axes if isinstance(size, Dim)}
    sizes = find_witness([size == actual for size, actual in axes], symbols, plain)
    if isinstance(sizes, NoWitness):
        raise misfit
    return ArraySource(array, layout.map_sizes(Substitution(sizes)), sizes=sizes)
