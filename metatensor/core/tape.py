"""What a trace records: storages, views of them, and the calls that read and write them.

The tape is imperative, as eager code is. A view is a layout over a storage, and an in-place operator
writes through one, so aliasing needs no bookkeeping of its own.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count
from types import CodeType, MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeGuard, TypeVar

from ..runtime.call_sites import is_in_try
from ..runtime.locations import Scope, SourceLocation, is_own_file, location_of_instruction
from ..symbolic import Size, Symbol
from .devices import Device
from .dtypes import DType
from .layout import Layout, Shape
from .operators import Operator
from .schema import call_by_name
from .trees import with_tensors

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

T = TypeVar("T")
next_serial = count().__next__


class Source(ABC):
    """Where the contents of a constant, a weight or an example come from. They are read only when needed."""

    # A literal cannot change after the trace.
    is_literal: bool = False
    # For an example: the sizes at which it stands for its tensor.
    sizes: Mapping[str, int] = MappingProxyType({})

    @abstractmethod
    def read(self) -> NDArray[np.uint8]:
        """The bytes of the storage, as a flat array."""


class Call:
    """A rule's answer to one distinct call. Arguments and result have layouts where tensors go."""

    __slots__ = (
        *("args", "binds", "computed", "in_try", "kwargs", "layouts", "nbytes", "operator"),
        *("path", "result", "scratch", "targets", "written"),
    )
    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    # The tensors of `result`, in order.
    layouts: tuple[Layout, ...]
    # For a derived form, the result of its base operator.
    computed: Any
    # Positions among the tensor arguments: those written to, and those that are returned themselves.
    written: tuple[int, ...]
    targets: tuple[int, ...]
    # The bytes that a plug-in's rule declared, or that a file stored. None leaves it to `hardware/`.
    scratch: Size | None
    # Symbols whose values this call decides.
    binds: tuple[Symbol, ...]
    # For a call that may refuse values: whether the model would have caught that when it first made the call.
    in_try: bool
    # Which of dispatch's short paths applies, and the storage size for the one that allocates.
    path: int
    nbytes: Size

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments by the names of the rule's parameters, with defaults for those that were left out."""
        return self.operator.schema.bind(self.args, self.kwargs)

    def argument(self, name: str) -> Any:
        """One of `arguments`, as in `call.argument("dim")`."""
        return self.arguments[name]

    def evaluate(self, trait: Callable[..., T]) -> T:
        """The value of a trait that is a function, such as `operator.flops`, for this call."""
        return call_by_name(trait, {**self.arguments, "result": self.result})


class Context(NamedTuple):
    """The part of the program in which a node runs. Neighbouring nodes share one."""

    # How many times a backward pass has begun or ended, so it is odd during one.
    phase: int = 0
    # Each GPU's current stream, where the code chose one. Streams count from 0, the default one.
    streams: tuple[tuple[str, int], ...] = ()
    # With its neighbours, the node spells out one of eager's kernels. It has no scratch of its own.
    is_fused: bool = False
    # The node only sets the model up, as sharding does, and does not count.
    is_setup: bool = False
    # The node is in the last of several equal steps, as in training or decoding.
    is_steady: bool = False

    @property
    def in_backward(self) -> bool:
        return self.phase % 2 == 1

    def stream_on(self, device: str) -> int:
        return dict(self.streams).get(device, 0)

    def with_stream(self, device: str, stream: int) -> Context:
        return self._replace(streams=tuple((dict(self.streams) | {device: stream}).items()))


@dataclass(eq=False, slots=True)
class ModuleCall:
    """One call of a module, the call within which it was made, and the first tensor that it returned."""

    scope: Scope
    caller: ModuleCall | None
    output: Value | None = None


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """One operator call in a trace. Equal calls share their `call`; all else is the node's own."""

    call: Call
    # The tensors among the arguments and in the result, in order.
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    # Rises from call to call, across all traces of the process.
    serial: int
    # The user's instruction that made the call, since finding its line costs time. A loaded node has the location.
    code: CodeType | SourceLocation | None
    offset: int
    scope: Scope | None
    context: Context = Context()  # noqa: RUF009
    # The innermost one.
    module_call: ModuleCall | None = None
    # The storages whose last tensor went away after this call and before the next.
    frees: list[Storage] | tuple[()] = ()

    def enclosing_calls(self) -> Iterator[ModuleCall]:
        """The calls of modules that were running, from the innermost."""
        call = self.module_call
        while call is not None:
            yield call
            call = call.caller

    @property
    def operator(self) -> str:
        """The operator's ATen name with its overload, such as `add.Tensor`."""
        return self.call.operator.name

    @property
    def args(self) -> tuple[Any, ...]:
        """The positional arguments, with the tensors of `inputs` in them."""
        args: tuple[Any, ...] = with_tensors(self.call.args, list(self.inputs))
        return args

    @property
    def kwargs(self) -> dict[str, Any]:
        """The keyword arguments, with the tensors of `inputs` in them."""
        kwargs: dict[str, Any] = with_tensors((self.call.args, self.call.kwargs), list(self.inputs))[1]
        return kwargs

    @property
    def arguments(self) -> dict[str, Any]:
        """All arguments by the names of the rule's parameters, with defaults, and with the tensors of `inputs`."""
        call = self.call
        return call.operator.schema.bind(*with_tensors((call.args, call.kwargs), list(self.inputs)))

    @property
    def module(self) -> str | None:
        """The path of the module that made the call: "" for the model itself, and None outside any."""
        return None if self.scope is None else self.scope.path

    @property
    def place(self) -> SourceLocation:
        """The `file` and `line` in the user's code."""
        if isinstance(self.code, SourceLocation):
            return self.code
        return location_of_instruction(self.code, self.offset, self.scope)

    @property
    def is_in_try(self) -> bool:
        """Whether the function that made the call has a `try` around it."""
        return isinstance(self.code, CodeType) and is_in_try(self.code, self.offset)

    @property
    def is_in_own_try(self) -> bool:
        """Whether the call stands in a `try` of the user's own files."""
        return self.call.in_try or (self.is_in_try and is_own_file(self.place.file or ""))

    def has_site_of(self, other: Node) -> bool:
        """Whether one instruction of the user's made both calls, as a composite function does."""
        return (self.code, self.offset, self.scope) == (other.code, other.offset, other.scope)

    def __repr__(self) -> str:
        arguments = [*map(repr, self.args), *[f"{name}={each!r}" for name, each in self.kwargs.items()]]
        results = ", ".join(map(repr, self.outputs)) or "None"
        return f"{self.operator}({', '.join(arguments)}) -> {results}  {self.place.with_preposition()}".rstrip()


def annotate(nodes: Iterable[Node], **changes: Any) -> None:
    """Set fields of `Context` on nodes of a tape that is still being recorded."""
    changed = cache(lambda context: context._replace(**changes))
    for node in nodes:
        node.context = changed(node.context)


class Storage:
    """A buffer of `nbytes` that belongs to the trace recorded on `tape`.

    `known` says that its contents follow from sizes, constants and examples alone, by way of `source` or
    `history`; None says that nothing was written to it yet.
    """

    __slots__ = ("history", "known", "nbytes", "source", "tape")

    def __init__(self, nbytes: Size, tape: list[Node] | None, source: Source | None = None) -> None:
        self.nbytes = nbytes
        self.tape = tape
        self.source = source
        self.known: bool | None = source is not None
        self.history: tuple[Node, ...] | list[Node] = ()

    @property
    def is_literal(self) -> bool:
        """Whether it holds numbers that the code spelled out, as in `torch.tensor([1, 2])`."""
        return self.source is not None and self.source.is_literal

    @property
    def example_sizes(self) -> Mapping[str, int]:
        """The sizes at which an example array stands for the contents."""
        return {} if self.source is None else self.source.sizes


class Value:
    """One tensor of a trace: a layout over a storage. Views and tensors written in place share a storage."""

    __slots__ = ("layout", "storage")

    def __init__(self, layout: Layout, storage: Storage) -> None:
        self.layout = layout
        self.storage = storage

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def device(self) -> Device:
        return self.layout.device

    def __repr__(self) -> str:
        return repr(self.layout)


class Handle:
    """What a front end's tensor holds. The tape holds none, so Python's reference counts give lifetimes."""

    __slots__ = ("owner", "value")

    def __init__(self, value: Value, owner: Handle | None) -> None:
        self.value = value
        self.owner = owner


class OwningHandle(Handle):
    """The handle that a storage was made with. Its views' handles keep it alive.

    A storage that lasts as long as its trace, as a weight's does, needs only a plain handle.
    """

    __slots__ = ()

    def __del__(self) -> None:
        try:
            storage = self.value.storage
        except AttributeError:
            # Ctrl-C came before the constructor was done.
            return
        if storage.tape:
            node = storage.tape[-1]
            if node.frees:
                node.frees.append(storage)
            else:
                node.frees = [storage]


class TracedTensor(Protocol):
    """A tensor without data, of any front end."""

    _handle: Handle


def has_handle(item: object) -> TypeGuard[TracedTensor]:
    """`isinstance(item, TracedTensor)`, which would be many times slower."""
    return hasattr(item, "_handle")


def allocate(layout: Layout, tape: list[Node] | None = None, source: Source | None = None) -> OwningHandle:
    """A tensor with a storage of its own."""
    return OwningHandle(Value(layout, Storage(layout.storage_bytes, tape, source)), None)
