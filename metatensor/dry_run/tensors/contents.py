"""The values of fake tensors, for when the script asks.

A script runs once and needs plain numbers. What follows from the real data and from constants is computed by replaying
a few recorded calls. What follows from weights is made up at the last large floating-point tensor, and the rest is
computed from there. So values agree with each other: the tokens that all experts get add up to those of the batch.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core.dataflow import read_storages, written_storages
from ...core.dtypes import DType
from ...core.operators import Family, Returns
from ...core.tape import Node, Storage, Value
from ...executors.arrays import numpy_dtype
from ...executors.replay import Replay
from ...runtime.errors import RunError
from ...values import transfers

Bytes = NDArray[np.uint8]
# A single floating-point number that is made up, such as a loss.
MADE_UP_NUMBER = 0.5
# Arithmetic on tensors with no more elements than this is always replayed.
_FEW_ELEMENTS = 16
# The most bytes of one operand that is replayed, of one that is kept for the next question, and of one whole replay.
_MOST_OPERAND_BYTES, _MOST_KEPT_BYTES, _MOST_REPLAYED_BYTES = 64 << 20, 1 << 20, 512 << 20
# These give indices beside their values. Other operators' second results, such as dropout's mask, are never read.
_SEARCHES = (transfers.selected_with_index, transfers.ordered)
# PyTorch checks its arguments with these, as that probabilities add up to 1. Made-up values must pass.
_VALIDATIONS = ("_is_all_true", "_is_any_true")
# It only sets its flag where a gradient has overflowed, and made-up ones never do.
_OVERFLOW_CHECK = "_amp_foreach_non_finite_check_and_unscale_"
# They give the positions of the rows that they keep. A trained model's boxes may all be kept, so all are.
_SELECTIONS = ("torchvision::nms",)
_THRESHOLDS = ("gt.Scalar", "ge.Scalar")


@dataclass(eq=False, slots=True)
class _Version:
    """What a storage holds from one write to the next."""

    storage: Storage
    dtype: DType
    is_exact: bool
    node: Node | None = None
    # The versions that the node read. None where the contents are made up instead.
    operands: Sequence[_Version] | None = None
    data: Bytes | None = None
    # Where `data` begins, if it is only a part of a large tensor on the host.
    start: int = 0
    # The least and the greatest element of real data that is too large to keep, or of a copy of such data.
    extremes: tuple[float, ...] = ()
    # Once it was computed, other answers rest on it.
    was_computed: bool = False


class Contents:
    """Follows a tape, and gives the values of its tensors."""

    def __init__(self, tape: list[Node]) -> None:
        self._tape, self._followed = tape, 0
        self._latest: dict[Storage, _Version] = {}

    def note_host_data(self, value: Value, data: Bytes | None, start: int = 0) -> None:
        """A real tensor's bytes from `start` on, which are copied. None makes them up."""
        self._follow()
        last = self._latest.get(value.storage)
        if (
            last
            and last.data is not None
            and data is not None
            and last.start == start
            and np.array_equal(last.data, data)
        ):
            return
        kept = None if data is None else data.copy()
        self._latest[value.storage] = _Version(value.storage, value.dtype, kept is not None, data=kept, start=start)

    @contextmanager
    def overlooking(self) -> Iterator[None]:
        """A block whose changes to the tape change no values."""
        self._follow()
        yield
        self._followed = len(self._tape)

    def note_extremes(self, value: Value, least: float, greatest: float) -> None:
        """What is known of a real tensor whose bytes were not kept."""
        self._version_of(value).extremes = least, greatest

    def extremes(self, value: Value) -> tuple[float, ...]:
        """The least and the greatest element, or nothing if the values are made up."""
        if not self.is_exact(value):
            return () if _is_part(value) else self._version_of(value).extremes
        array = self.array(value)
        return (float(array.min()), float(array.max())) if array.size and self.is_exact(value) else ()

    def is_exact(self, value: Value) -> bool:
        """Whether nothing that is made up has a part in the tensor."""
        self._follow()
        return self._version_of(value).is_exact

    def maker_of(self, value: Value) -> str | None:
        """The name of the operator that last wrote the tensor's storage."""
        self._follow()
        node = self._version_of(value).node
        return None if node is None else node.operator

    def array(self, value: Value) -> NDArray[Any]:
        """The tensor's present values. The array is not to be written to."""
        self._follow()
        version, replay = self._version_of(value), Replay({})
        if not _is_affordable(version):
            version.is_exact = False
            replay.buffers[value.storage] = _zeros(value.storage)
        else:
            replay.buffers[value.storage] = self._computed([version])[version]
        array: NDArray[Any] = replay.read(value)
        return array

    def decided_sizes(self, node: Node) -> dict[str, int] | None:
        """The sizes that values decide in a call that is about to be made, such as `nonzero`."""
        self._follow()
        operands = [self._version_of(value) for value in node.inputs if value.storage in read_storages(node)]
        for version in filter(_is_threshold_on_scores, operands):
            # A trained model may be sure of everything, so the largest selection is the one to plan for.
            version.data, version.operands = np.ones(int(version.storage.nbytes), np.uint8), None
        # The tensor that a mask selects from may be large, and its values decide nothing.
        computed = self._computed([version for version in operands if _is_affordable(version)])
        replay = _replayed(node, {version.storage: data for version, data in computed.items()})
        return None if replay is None else replay.sizes

    def _version_of(self, value: Value) -> _Version:
        return self._latest.get(value.storage) or _Version(value.storage, value.dtype, is_exact=False)

    def _follow(self) -> None:
        nodes = self._tape[self._followed :]
        self._followed += len(nodes)
        for node in nodes:
            operator = node.call.operator
            if operator.returns is not Returns.VIEW and operator.name != _OVERFLOW_CHECK:
                self._note_writes(node)

    def _note_writes(self, node: Node) -> None:
        written, read = written_storages(node), read_storages(node)
        # What is written to in part keeps the rest.
        read += [value.storage for value in node.inputs if value.storage in written and _is_part(value)]
        needed = [value for value in node.inputs if value.storage in read]
        operands = [self._version_of(value) for value in needed]
        is_exact = not node.call.operator.random and all(operand.is_exact for operand in operands)
        results = [*node.outputs, *[node.inputs[index] for index in node.call.written]]
        is_replayed = is_exact or _is_worth_replaying(node, needed, results)
        for value in results:
            if value.storage in written:
                version = _Version(value.storage, value.dtype, is_exact, node, operands if is_replayed else None)
                if _copies_all(node) and operands:
                    version.extremes = operands[0].extremes
                self._latest[value.storage] = version

    def _computed(self, wanted: list[_Version]) -> dict[_Version, Bytes]:
        """The bytes of each one's whole storage."""
        found: dict[_Version, Bytes] = {}
        for version in _in_order(wanted):
            data = _whole(version) if version.data is not None else self._made(version, found)
            found[version], version.was_computed = data, True
            if version.data is None and data.nbytes <= _MOST_KEPT_BYTES:
                version.data, version.operands = data, None
        return {operand: found[operand] for operand in wanted}

    def _made(self, version: _Version, found: dict[_Version, Bytes]) -> Bytes:
        if version.node is not None and version.operands is not None:
            version.is_exact &= all(operand.is_exact for operand in version.operands)
            replay = _replayed(version.node, {operand.storage: found[operand] for operand in version.operands})
            if replay is not None:
                data: Bytes = replay.buffers[version.storage]
                return data
        version.is_exact = False
        return _made_up(version)


def _replayed(node: Node, operands: dict[Storage, Bytes]) -> Replay | None:
    """Carry out one call, with zeros in the tensors that `operands` lacks. None if its kernel fails."""
    if node.operator in _SELECTIONS:
        return None
    replay = Replay({})
    others = {value.storage for value in (*node.inputs, *node.outputs)} - operands.keys()
    replay.owned = {storage for storage in others if isinstance(storage.nbytes, int)}
    replay.buffers = operands | {storage: _zeros(storage) for storage in replay.owned}
    try:
        replay.run([node], seed=node.serial)
    except RunError:
        return None
    return replay


def _zeros(storage: Storage) -> Bytes:
    """A buffer that takes no memory until it is written to."""
    return np.zeros(int(storage.nbytes), np.uint8)


def _is_part(value: Value) -> bool:
    return bool(value.layout.nbytes != value.storage.nbytes)


def _copies_all(node: Node) -> bool:
    """Whether a call copies a whole tensor and keeps its numbers, as a move to the card does."""
    if node.call.operator.family not in (Family.CONVERSION, Family.CLONE) or node.call.written:
        return False
    return node.outputs[0].dtype is node.inputs[0].dtype and not _is_part(node.inputs[0])


def _is_threshold_on_scores(version: _Version) -> bool:
    """Whether it is a mask such as `scores > 0.9`, of made-up scores, that the script has not looked at yet."""
    node = version.node
    if version.is_exact or version.was_computed or node is None or node.operator not in _THRESHOLDS:
        return False
    # A random mask, such as `rand(n) > 0.85`, selects its share.
    if any(scores.node and scores.node.call.operator.random for scores in version.operands or ()):
        return False
    return node.inputs[0].dtype.is_inexact and 0 <= node.call.args[1] <= 1


def _is_affordable(version: _Version) -> bool:
    return version.data is not None or int(version.storage.nbytes) <= _MOST_OPERAND_BYTES


def _is_worth_replaying(node: Node, operands: list[Value], results: list[Value]) -> bool:
    """Whether a call on made-up values gives indices, counts or truth values, or only a few numbers from a few."""
    if node.operator in _VALIDATIONS:
        return False
    is_discrete = [not value.dtype.is_inexact for value in results]
    if all(is_discrete) or (any(is_discrete) and node.call.operator.values in _SEARCHES):
        return True
    is_small = all(int(value.layout.numel) <= _FEW_ELEMENTS for value in (*operands, *results))
    return is_small or node.call.operator.family in (Family.CONVERSION, Family.CLONE)


def _in_order(wanted: list[_Version]) -> Iterator[_Version]:
    """Each version after those that it needs. Where that would cost too much, it is made up instead."""
    seen: set[_Version] = set()
    waiting, spent = [(operand, False) for operand in wanted], 0
    while waiting:
        version, is_ready = waiting.pop()
        if is_ready:
            yield version
        elif version not in seen:
            seen.add(version)
            spent += int(version.storage.nbytes) if version.data is None else 0
            if spent > _MOST_REPLAYED_BYTES or not all(map(_is_affordable, version.operands or ())):
                version.operands = None
            waiting += [(version, True), *[(operand, False) for operand in version.operands or ()]]


def _whole(version: _Version) -> Bytes:
    assert version.data is not None
    if version.data.nbytes == version.storage.nbytes:
        return version.data
    whole = _zeros(version.storage)
    whole[version.start : version.start + version.data.nbytes] = version.data
    return whole


def _made_up(version: _Version) -> Bytes:
    """Uneventful values: finite, positive and below 1, with checks that pass and searches that find nothing."""
    dtype, node = numpy_dtype(version.dtype), version.node
    count = int(version.storage.nbytes) // dtype.itemsize
    if version.dtype.is_inexact and count > 1:
        numbers = 0.1 + 0.8 * np.random.default_rng(node.serial if node else 0).random(count, np.float32)
    elif version.dtype.is_inexact:
        numbers = np.full(count, MADE_UP_NUMBER)
    elif dtype.kind == "b":
        numbers = np.full(count, node is not None and "all" in node.operator)
    elif node is not None and node.operator in _SELECTIONS:
        numbers = np.arange(count)
    else:
        numbers = np.full(count, int(count == 1))
    data: Bytes = numbers.astype(dtype).view(np.uint8)
    return data
