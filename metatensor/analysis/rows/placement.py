"""Where the rows lie in a tensor, and where one call puts them, going by its operator's trait `axes`."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...core.calls import named_arguments
from ...core.layout import Layout
from ...core.operators import Returns
from ...core.tape import Call, Node
from ...core.traits import AxisFlow, Combine, Labels
from ...core.trees import leaves
from ...graph.graph import Graph
from ...symbolic import Expr, Size, Substitution, Term, product, symbols_of
from ...symbolic.division import floordiv
from ...symbolic.facts import Facts
from ...symbolic.sizes import atoms_of, of_atom


class Rows(NamedTuple):
    """The axis that holds the rows. It is `outer` stretches long, and each stretch has every row's elements in turn.

    So `[batch*seq]` from `[batch, seq]` has one stretch, and `[seq*batch]` from `[seq, batch]` has `seq` of them.
    """

    axis: int
    size: Size
    outer: Size = 1
    # The call of `sort` that has shuffled this axis, if it is not in its first order.
    order: Node | None = None

    def lines_up_with(self, other: Rows) -> bool:
        """Whether equal positions on the two axes belong to the same row."""
        return is_same(self.size, other.size) and is_same(self.outer, other.outer) and self.order is other.order


class Refusal(NamedTuple):
    """Why a result does not keep the rows apart. The reason follows the operator's name in a sentence."""

    reason: str
    # False where the rows may be independent after all, and only the proof is missing.
    is_certain: bool = True


# What becomes of the rows in one result: it has them, it reduces them, it mixes them, or it has nothing of them.
Outcome = Rows | Combine | Refusal | None

_WORKS_ACROSS = Refusal("works across the rows")
_CROSSES = Refusal("pairs each row with other rows")
_SCRAMBLES = Refusal("cuts across the rows, so that elements of one land in another")
_BY_POSITION = Refusal("treats each row by its position")
_NO_TRAIT = Refusal("is not known to keep the rows apart", is_certain=False)
RAGGED = Refusal("gives a size that the rows' values decide", is_certain=False)
_OVER_SELECTION = Refusal("reduces a selection, which may be empty in a chunk", is_certain=False)
_DEFINED_IF_EMPTY = Combine.SUM, Combine.PRODUCT, Combine.EUCLIDEAN_NORM, Combine.WEIGHTED_MEAN


def is_same(first: Size, second: Size) -> bool:
    """Whether two sizes are equal whatever their symbols are."""
    return (first == second) is True


class RowCount:
    """The size that counts the rows, and arithmetic on the sizes that depend on it."""

    def __init__(self, graph: Graph, name: str, others: Mapping[str, int]) -> None:
        """`others` has the values of those other sizes that are known."""
        self.size = of_atom(graph.symbols[name])
        every_fact = Facts()
        for condition in graph.size_conditions:
            every_fact.add(condition.test)
        simplest = every_fact.simplify(self.size)
        # The graph's conditions may leave one value only. Then no size counts as depending on it.
        self.is_fixed = isinstance(simplest, int)
        # Sizes that must be equal count the same rows.
        equal = [name for name in graph.size_names if every_fact.simplify(of_atom(graph.symbols[name])) is simplest]
        self.names = frozenset([] if self.is_fixed else equal)
        # The lengths of selections from the rows, which count rows as well. `Selections` adds each as it is made.
        # Those of one mask all stand for the first.
        self.selections: dict[str, Size] = {}
        # A chunk need not take the branches that the whole takes, so conditions on the count simplify nothing.
        self._facts = Facts()
        for condition in graph.size_conditions:
            if not self.is_in(condition.test):
                self._facts.add(condition.test)
        self._known = Substitution({**others, **dict.fromkeys(self.names, self.size)})
        self._layouts: dict[Layout, Layout] = {}

    def is_in(self, term: object) -> bool:
        """Whether a term, or a layout, depends on the number of rows."""
        symbols = term.symbols if isinstance(term, Layout) else symbols_of(term)
        return any(symbol.name in self.names or symbol.name in self.selections for symbol in symbols)

    def simplified(self, size: Size) -> Size:
        result: Size = self._known(self._facts.simplify(size))
        if any(symbol.name in self.selections for symbol in symbols_of(result)):
            result = Substitution(self.selections)(result)
        return result

    def simplified_layout(self, layout: Layout) -> Layout:
        if layout not in self._layouts:
            self._layouts[layout] = layout.map_sizes(self.simplified)
        return self._layouts[layout]

    def shape_of(self, layout: Layout) -> list[Size]:
        return [self.simplified(size) for size in layout.shape]

    def quotient(self, top: Size, bottom: Size) -> Size | None:
        """None unless it is exact, and the same for any number of rows."""
        if is_same(bottom, 0):
            return None
        result = floordiv(top, bottom)
        return result if is_same(result * bottom, top) and not self.is_in(result) else None

    def unit_of(self, size: Size) -> Size | None:
        """The number of rows, or the length of a selection, of which a size is a multiple."""
        units = self.size, *[self.selections[each.name] for each in symbols_of(size) if each.name in self.selections]
        return next((each for each in units if self.quotient(size, each) is not None), None)

    def rows_in(self, layout: Layout) -> Rows | None:
        """One stretch of rows, if just one axis depends on their number, and is a multiple of it."""
        holding = [Rows(axis, size) for axis, size in enumerate(self.shape_of(layout)) if self.is_in(size)]
        return holding[0] if len(holding) == 1 and self.unit_of(holding[0].size) is not None else None


class TensorArgument(NamedTuple):
    """A tensor among a call's arguments."""

    parameter: str
    # Where it stands, if the argument is a list.
    position: int | None
    layout: Layout
    is_read: bool


def operands_of(call: Call) -> list[TensorArgument]:
    """In the order of a node's `inputs`."""
    operands: list[TensorArgument] = []
    for name, argument in named_arguments(call.operator, call.args, call.kwargs):
        for position, leaf in enumerate(leaves(argument)):
            if isinstance(leaf, Layout):
                is_read = name != "out" and not (call.operator.ignores_first and not operands)
                operands.append(TensorArgument(name, None if leaf is argument else position, leaf, is_read))
    return operands


def flow_of(call: Call) -> AxisFlow | None:
    """The value of the trait `axes` for one call."""
    trait = call.operator.axes
    return call.evaluate(trait) if callable(trait) else trait


def _label_at(labels: Labels, axis: int, ndim: int) -> Hashable:
    """Labels count from the last axis, as broadcasting does. Those that `...` stands for are negative numbers."""
    has_leading = bool(labels) and labels[0] is ...
    beyond = ndim - axis - (len(labels) - has_leading)
    if beyond <= 0:
        return labels[axis - ndim]
    return -beyond if has_leading else None


def _axis_with(label: Hashable, labels: Labels, ndim: int) -> int | None:
    return next((axis for axis in range(ndim) if _label_at(labels, axis, ndim) == label), None)


def _for_result(items: Sequence[object], index: int) -> int | None:
    """Which entry is a result's, where one entry serves them all."""
    if len(items) == 1:
        return 0
    return index if index < len(items) else None


class CallFlow:
    """Follows the rows through one call."""

    def __init__(self, call: Call, count: RowCount) -> None:
        self._call, self._count = call, count
        self.operands, self.flow = operands_of(call), flow_of(call)

    def outcomes(self, placed: Sequence[Rows | None], looks_up_own_rows: bool) -> list[Outcome]:
        """For each result, given where each operand has its rows.

        `looks_up_own_rows` says that the indices into the first operand's rows each point into their own row.
        """
        outcomes = self._outcomes(placed, looks_up_own_rows)
        layouts = [*self._call.layouts, *[operand.layout for operand in self.operands]]
        if any(symbol.name in self._count.selections for layout in layouts for symbol in layout.symbols):
            return [self._for_selections(each, result) for each, result in zip(outcomes, self._call.layouts)]
        doubted = [outcome is _SCRAMBLES or outcome is _CROSSES for outcome in outcomes]
        if any(doubted) and any(map(self._is_opaque, layouts)):
            return [_NO_TRAIT if is_doubted else each for each, is_doubted in zip(outcomes, doubted)]
        return outcomes

    def _for_selections(self, outcome: Outcome, result: Layout) -> Outcome:
        """A chunk may select nothing, so a reduction must have a value for that."""
        if isinstance(outcome, Combine) and outcome not in _DEFINED_IF_EMPTY and result.dtype != "bool":
            return _OVER_SELECTION
        return outcome._replace(is_certain=False) if isinstance(outcome, Refusal) else outcome

    def numbers_from_selections(self) -> set[str]:
        """The lengths that the call computes with, rather than take as a shape."""
        sizes = () if self.flow is None else self.flow.sizes
        terms = [term for name, term in self._terms() if name not in sizes]
        return {symbol.name for term in terms for symbol in term.symbols} & self._count.selections.keys()

    def _is_opaque(self, layout: Layout) -> bool:
        """With other sizes inside a division, as in `height // 7`, two shapes may agree although that does not show."""
        atoms = [atom for size in self._count.shape_of(layout) for atom in atoms_of(size) if atom.args]
        return any(symbol.name not in self._count.names for atom in atoms for symbol in atom.symbols)

    def _outcomes(self, placed: Sequence[Rows | None], looks_up_own_rows: bool) -> list[Outcome]:
        results, flow = self._call.layouts, self.flow
        with_rows = [(each, rows) for each, rows in zip(self.operands, placed) if rows is not None and each.is_read]
        if not with_rows and not any(map(self._count.is_in, results)) and not self._is_view_by_count():
            return [None] * len(results)
        if self._call.binds:
            return [RAGGED] * len(results)
        if flow is None:
            return [_NO_TRAIT if with_rows else _BY_POSITION._replace(is_certain=False)] * len(results)
        if self._is_view_by_count() or not self._sizes_are_multiples(flow):
            return [_BY_POSITION] * len(results)
        if flow.reshapes:
            return [self._reshaped(*with_rows[0], results[0]) if with_rows else _BY_POSITION]
        if not with_rows:
            return [self._repeated(flow, index, placed) for index in range(len(results))]
        addressed = None
        if placed[0] is not None and placed[0].axis in flow.lookups:
            if not looks_up_own_rows:
                return [Refusal("picks rows by their positions")] * len(results)
            addressed = with_rows.pop(0)
        refusal = self._refusal(flow, with_rows, placed)
        return [refusal or self._carried(flow, index, with_rows, addressed) for index in range(len(results))]

    def _terms(self) -> Iterator[tuple[str, Term]]:
        """The arguments that depend on the number of rows, with their parameters."""
        for name, argument in named_arguments(self._call.operator, self._call.args, self._call.kwargs):
            yield from [(name, leaf) for leaf in leaves(argument) if isinstance(leaf, Term) and self._count.is_in(leaf)]

    def _is_view_by_count(self) -> bool:
        """As `table[n - 1]` is. A view has no kernel that could be handed the whole count."""
        if self._call.operator.root.returns is not Returns.VIEW:
            return False
        sizes = () if self.flow is None else self.flow.sizes
        is_cut = self.flow is not None and bool(self.flow.cuts)
        if is_cut and not self._count.is_in(self.operands[0].layout):
            sizes = ()
        return any(name not in sizes for name, _ in self._terms())

    def _sizes_are_multiples(self, flow: AxisFlow) -> bool:
        """`w.repeat(n // 2)` may be `n` long, and yet it differs from row to row."""
        if self._call.operator.root.returns is Returns.VIEW or flow.reshapes:
            return True
        count = self._count
        stated = [
            count.simplified(term) for name, term in self._terms() if name in flow.sizes and isinstance(term, Expr)
        ]
        return all(count.unit_of(size) is not None for size in stated)

    def _labels(self, flow: AxisFlow, operand: TensorArgument) -> Labels:
        return flow.operands.get(operand.parameter, flow.others)

    def _label(self, flow: AxisFlow, operand: TensorArgument, rows: Rows) -> Hashable:
        return _label_at(self._labels(flow, operand), rows.axis, operand.layout.ndim)

    def _reshaped(self, operand: TensorArgument, rows: Rows, result: Layout) -> Outcome:
        """The elements keep their order, so the whole tensor has as many stretches of rows as before."""
        count = self._count
        found, unit = count.rows_in(result), count.unit_of(rows.size)
        if found is None or unit is None:
            return _SCRAMBLES
        stretches = product(count.shape_of(operand.layout)[: rows.axis]) * rows.outer
        outer = count.quotient(stretches, product(count.shape_of(result)[: found.axis]))
        if outer is None or count.quotient(found.size, outer * unit) is None:
            return _SCRAMBLES
        placed = found._replace(outer=outer, order=rows.order)
        return placed if rows.order is None or placed.lines_up_with(rows) else _SCRAMBLES

    def _repeated(self, flow: AxisFlow, index: int, placed: Sequence[Rows | None]) -> Outcome:
        """A result that has rows although no operand does, as `zeros(n, 4)` and `bias.expand(n, 4)` do."""
        result, entry = self._call.layouts[index], _for_result(flow.results, index)
        found = self._count.rows_in(result)
        label = None if found is None or entry is None else _label_at(flow.results[entry], found.axis, result.ndim)
        if found is None or label is None or not self._others_broadcast(flow, label, placed):
            return _BY_POSITION
        # The result is the same along this axis, so any layout of the rows in it is right. That of the first operand,
        # as in `zeros_like(x)`, is the one that later calls most likely need.
        model = placed[0] if placed else None
        if model is not None and self._label(flow, self.operands[0], model) == label:
            is_overwritten = self._call.operator.returns is Returns.SELF
            return found._replace(outer=model.outer, order=model.order if is_overwritten else None)
        return found

    def _others_broadcast(self, flow: AxisFlow, label: Hashable, placed: Sequence[Rows | None]) -> bool:
        """Whether the operands without rows are the same for every row."""
        for operand, rows in zip(self.operands, placed):
            axis = _axis_with(label, self._labels(flow, operand), operand.layout.ndim)
            if rows is None and operand.is_read and axis is not None:
                size = self._count.simplified(operand.layout.shape[axis])
                if not (is_same(size, 0) if label in flow.cuts else flow.broadcasts and is_same(size, 1)):
                    return False
        return True

    def _refusal(
        self, flow: AxisFlow, with_rows: Sequence[tuple[TensorArgument, Rows]], placed: Sequence[Rows | None]
    ) -> Refusal | None:
        """Whether the operands' rows fail to meet on one label."""
        labels = {self._label(flow, *each) for each in with_rows}
        if None in labels:
            return _WORKS_ACROSS
        if len(labels) > 1:
            return _CROSSES
        (label,), (_, first) = labels, with_rows[0]
        if not self._others_broadcast(flow, label, placed):
            return _BY_POSITION
        if any(self._count.is_in(cut) for other, cuts in flow.cuts.items() if other != label for cut in cuts):
            return _BY_POSITION
        if label not in flow.cuts:
            return None if all(rows.lines_up_with(first) for _, rows in with_rows) else _CROSSES
        stretch = floordiv(first.size, first.outer)
        if not all(is_same(stretch * rows.outer, rows.size) for _, rows in with_rows):
            return _SCRAMBLES
        cuts = next(cuts for other, cuts in flow.cuts.items() if other == label)
        is_between_stretches = all(
            self._count.quotient(self._count.simplified(cut), stretch) is not None for cut in cuts
        )
        return None if is_between_stretches else _BY_POSITION

    def _carried(
        self,
        flow: AxisFlow,
        index: int,
        with_rows: Sequence[tuple[TensorArgument, Rows]],
        addressed: tuple[TensorArgument, Rows] | None,
    ) -> Outcome:
        """One result of a call whose operands' rows meet on one label."""
        result, entry = self._call.layouts[index], _for_result(flow.results, index)
        if entry is None:
            return _NO_TRAIT
        operand, rows = with_rows[0]
        label = self._label(flow, operand, rows)
        axis = _axis_with(label, flow.results[entry], result.ndim)
        if axis is None and addressed is not None:
            # A write at the indices, whose result is like the tensor that they point into.
            operand, rows = addressed
            axis = _axis_with(self._label(flow, operand, rows), flow.results[entry], result.ndim)
        if axis is None:
            entry = _for_result(flow.combine, index)
            combine = None if entry is None else flow.combine[entry]
            if combine is None or self._count.is_in(result):
                return _WORKS_ACROSS
            return combine if self._call.operator.returns is Returns.NEW else _NO_TRAIT
        found = self._count.rows_in(result)
        if found is None or found.axis != axis:
            return _BY_POSITION if label in flow.cuts else _CROSSES
        if is_same(found.size, rows.size):
            return rows._replace(axis=axis)
        outer = self._count.quotient(found.size, floordiv(rows.size, rows.outer))
        if label not in flow.cuts or outer is None or any(each.order is not None for _, each in with_rows):
            return _BY_POSITION
        return found._replace(outer=outer)
