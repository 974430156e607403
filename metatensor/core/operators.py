"""An operator: one ATen overload, with its rule and its traits."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from ..symbolic import Size
from .schema import Schema, schema_of
from .traits import AxisFlow, Lookup, MaskedWrite, Promotion

Rule = Callable[..., Any]


class Returns(Enum):
    """What the tensors in a rule's result are."""

    NEW = "new tensors"
    VIEW = "views of the first tensor"
    SELF = "the first tensor itself, with the layout that the rule gives"
    REBOUND = "the first tensor itself, now over the last tensor's storage"
    OUT = "the tensors passed as `out`"
    NUMBER = "a Python number, which the rule describes as a 0-d tensor"


class Family(Enum):
    """What an operator computes, for analyses that look for a pattern. docs/adding-operators.md has the members."""

    CLONE = auto()
    CONVERSION = auto()
    ASSIGNMENT = auto()
    GATHER = auto()
    INDEX = auto()
    INDEX_PUT = auto()
    MASKED_SELECT = auto()
    NONZERO = auto()
    EMBEDDING = auto()
    RANGE = auto()
    SORT = auto()
    DIVISION = auto()
    HISTOGRAM = auto()
    RUNNING_SUM = auto()
    PRODUCT = auto()
    GROUPED_PRODUCT = auto()
    CONVOLUTION = auto()
    ATTENTION = auto()
    RECURRENT = auto()
    FFT = auto()
    CONCATENATION = auto()
    LOG_SOFTMAX = auto()


@dataclass(frozen=True, eq=False)
class Operator:
    """One overload, such as `add.Tensor`: its rule, and the traits that are declared beside the rule.

    A trait that is a function is given the arguments that its parameters name, and `result` if it names that.
    """

    name: str
    rule: Rule
    returns: Returns = Returns.NEW
    # The rule's parameters whose tensors are written to.
    mutates: tuple[str, ...] = ()
    # The functional operator or the view that an in-place, `out=` or `_copy` form derives from.
    base: Operator | None = None
    # The result is not a function of the arguments.
    random: bool = False
    # It raises for some values, so a run carries it out even though nothing needs a result of it.
    checks_values: bool = False
    # It changes what later random operators draw. Its parameter `device` says whose generator it is.
    sets_random_state: bool = False
    # Its result is the state of a generator.
    reads_random_state: bool = False
    # It gives the first tensor's storage the size `nbytes`.
    resizes_storage: bool = False
    # Several of the view's elements may be one place in memory.
    may_overlap: bool = False
    # The result's elements are left as the allocator found them.
    uninitialized: bool = False
    # The first tensor's elements are not read: only its layout counts, or it is overwritten.
    ignores_first: bool = False
    # A derived form may store the result in a tensor of another dtype.
    casts: bool = False
    # The result's layout is the caller's choice, so it is checked against the storage.
    unchecked_layout: bool = False
    # For a `_foreach` operator, the one that it applies to each member of its lists.
    member: Operator | None = None
    # The parameters that the `_foreach` form takes by position, where the last is a keyword of this rule.
    foreach_parameters: tuple[str, ...] = ()

    # Floating-point operations of a call. A multiply and an add count as two.
    flops: Callable[..., Size] | None = None
    # A BLAS product, which `linear`, `matmul` and `einsum` come down to.
    is_product: bool = False
    family: Family | None = None
    promotion: Promotion | None = None
    # Which arguments of a call hold indices or masks, and what those must fit.
    indexing: Callable[..., Iterable[Lookup | MaskedWrite]] | None = None
    # Which axes of the operands become which of the results. Without it, the operator counts as mixing them all.
    axes: AxisFlow | Callable[..., AxisFlow | None] | None = None
    # The ranges of the results' elements from those of the operands, as `values/transfers.py` has them.
    values: Callable[..., Any] | None = None

    # It reads other positions than it writes, so no input may be the tensor that is written to.
    needs_separate_target: bool = False
    # The in-place form takes a tensor whose elements share memory. Eager only warns of that.
    writes_to_expanded: bool = False
    # The `out=` form starts by copying the first tensor, so that one may be `out` all the same.
    out_may_be_first: bool = False
    # Eager computes the result apart and copies it, so an `out` that has to be resized is contiguous.
    copies_into_out: bool = False
    # An `out` whose elements share memory is refused even if it is about to be resized.
    checks_out_before_resizing: bool = False

    @property
    def schema(self) -> Schema:
        """The rule's parameters. A derived form has those of its base, and `out` is not among them."""
        return schema_of(self.rule)

    @property
    def root(self) -> Operator:
        """The operator that this one derives from in the end, or itself."""
        return self if self.base is None else self.base.root

    @property
    def stem(self) -> str:
        """`add` for `add.Tensor`, `add.out` and `add_.Scalar` alike."""
        return self.name.partition(".")[0].removesuffix("_")

    @property
    def library(self) -> str:
        """`mylib` for `mylib::name`, and nothing for ATen's operators."""
        return self.name.rpartition("::")[0]

    def replace(self, **changes: object) -> Operator:
        """A copy with other values for some fields.

        `dataclasses.replace` does the same field by field, which for all derived forms would slow the first trace.
        """
        derived = object.__new__(Operator)
        vars(derived).update(vars(self), **changes)
        return derived

    def renamed(self, name: str) -> Operator:
        """The same operator under another name, for forms that ATen names irregularly."""
        return self.replace(name=name)

    def __repr__(self) -> str:
        return self.name
