"""Memory that grows with each step, and the line of the script that keeps it."""

from __future__ import annotations

import ast
import sys
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from types import FrameType, ModuleType
from typing import NamedTuple

import torch

from ...analysis.memory.lifetimes import Buffer
from ...core.memory_annotations import STATE
from ...core.tape import Storage
from ...runtime.call_sites import syntax_of_file
from ...runtime.frames import variables_of
from ...runtime.locations import SourceLocation, is_own_file
from ...torch.engine.fake_tensor import FakeTensor
from ..tensors.usage import Usage, counted_bytes, site_of

# How many steps in a row must show growth. Fewer could be a cache that fills once.
STEPS_TO_CONFIRM = 4
_DEPTH, _MOST_ITEMS = 4, 256
# Libraries keep a number for each step until they next log. That is no leak to speak of.
_SMALL_BYTES = 4096


@dataclass(frozen=True)
class Leak:
    """`nbytes` more stay alive with each step. It is 0 where only autograd's graph grows, which lies on the host."""

    nbytes: int
    place: SourceLocation
    # The script's variable that holds it, if that was found.
    variable: str | None
    keeps_graph: bool


class _Variable(NamedTuple):
    name: str
    file: str


class _Held(NamedTuple):
    """How many fake tensors, and how many nodes of autograd, can be reached from a variable."""

    tensors: int
    nodes: int


@dataclass(frozen=True)
class _Survey:
    alive: dict[Storage, Buffer]
    held: dict[_Variable, _Held]


class Leaks:
    """Compares what is alive at the ends of steps."""

    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        self._surveys: deque[_Survey] = deque(maxlen=STEPS_TO_CONFIRM)

    def survey(self) -> None:
        """Call this at the same point of each step."""
        # An optimizer's history, such as that of L-BFGS, has an end.
        alive = self._usage.alive(without=[STATE])
        on_card = {storage: buffer for storage, buffer in alive.items() if buffer.device.type == "cuda"}
        self._surveys.append(_Survey(on_card or alive, _held_by_variables(sys._getframe())))

    def forget(self) -> None:
        """The next surveys are taken at another point of the step."""
        self._surveys.clear()

    @property
    def is_in_doubt(self) -> bool:
        """Whether something has grown, but for too few steps to tell."""
        if not 2 <= len(self._surveys) < STEPS_TO_CONFIRM:
            return False
        return bool(self._growing_variables()) or self._growth()[0] >= _SMALL_BYTES

    def found(self) -> Leak | None:
        if len(self._surveys) < STEPS_TO_CONFIRM - 1:
            return None
        (nbytes, maker), variables = self._growth(), self._growing_variables()
        held = self._surveys[-1].held
        for variable in sorted(variables, key=held.__getitem__, reverse=True):
            keeps_graph = held[variable].nodes > self._surveys[-2].held.get(variable, _Held(0, 0)).nodes
            if (place := _line_that_extends(variable)) and (keeps_graph or nbytes >= _SMALL_BYTES):
                return Leak(nbytes, place, variable.name, keeps_graph)
        return Leak(nbytes, maker, None, False) if nbytes >= _SMALL_BYTES else None

    def _growth(self) -> tuple[int, SourceLocation]:
        """The bytes for each step, from the lines whose tensors get more in number, and the chief of those lines."""
        counts = [Counter(map(site_of, survey.alive.values())) for survey in self._surveys]
        sites = {site for site in counts[-1] if all(later[site] > earlier[site] for earlier, later in pairwise(counts))}
        nbytes, places = Counter[object](), {}
        for buffer in self._surveys[-1].alive.values():
            if (site := site_of(buffer)) in sites:
                nbytes[site] += counted_bytes(buffer)
                places[site] = buffer.place
        for site in nbytes:
            nbytes[site] = nbytes[site] * (counts[-1][site] - counts[-2][site]) // counts[-1][site]
        return nbytes.total(), places[nbytes.most_common(1)[0][0]] if nbytes else SourceLocation()

    def _growing_variables(self) -> list[_Variable]:
        def grows(variable: _Variable) -> bool:
            sizes = [sum(survey.held.get(variable, ())) for survey in self._surveys]
            # A variable that is first set after the optimizer's step has not grown by that.
            is_set = len(sizes) > 2 or variable in self._surveys[0].held
            return is_set and all(later > earlier for earlier, later in pairwise(sizes))

        return list(filter(grows, self._surveys[-1].held))


def _held_by_variables(frame: FrameType | None) -> dict[_Variable, _Held]:
    """For the variables of the script's own frames, and the attributes of its own objects among them."""
    held: dict[_Variable, _Held] = {}
    # Many variables lead into the one graph of the present step, so each of its nodes is measured once.
    depths: dict[object, int] = {}
    while frame is not None:
        if is_own_file(file := frame.f_code.co_filename):
            for variable, item in _variables({**frame.f_globals, **variables_of(frame)}, file, depth=2):
                tensors = list(_fake_tensors(item, _DEPTH))
                if tensors or isinstance(item, int | float | list | dict | deque | tuple | torch.Tensor | None):
                    held[variable] = _Held(
                        len(tensors), sum(_graph_depth(tensor.grad_fn, depths) for tensor in tensors)
                    )
        frame = frame.f_back
    return held


def _variables(names: dict[str, object], file: str, depth: int) -> Iterator[tuple[_Variable, object]]:
    for name, item in list(names.items()):
        if isinstance(item, type | ModuleType) or not isinstance(name, str) or name.startswith("__"):
            continue
        home = getattr(sys.modules.get(type(item).__module__), "__file__", None)
        if home is None or not is_own_file(home):
            yield _Variable(name, file), item
        elif depth:
            yield from _variables(getattr(item, "__dict__", {}), home, depth - 1)


def _fake_tensors(item: object, depth: int) -> Iterator[FakeTensor]:
    if isinstance(item, FakeTensor):
        yield item
    elif depth and isinstance(item, list | tuple | deque | dict):
        items = dict.values(item) if isinstance(item, dict) else item
        # A long list is the data set unless it ends in fake tensors.
        if len(items) <= _MOST_ITEMS or next(_fake_tensors(next(reversed(items)), 2), None) is not None:
            for part in list(items):
                yield from _fake_tensors(part, depth - 1)


def _graph_depth(start: torch.autograd.graph.Node | None, depths: dict[object, int]) -> int:
    """The longest chain of autograd's nodes behind a tensor. It grows if the tensor follows from earlier steps."""
    waiting = [] if start is None else [start]
    while waiting:
        earlier = [node for node, _ in waiting[-1].next_functions if node is not None]
        if unknown := [node for node in earlier if node not in depths]:
            waiting += unknown
        else:
            depths[waiting.pop()] = 1 + max(map(depths.__getitem__, earlier), default=0)
    return depths.get(start, 0)


def _line_that_extends(variable: _Variable) -> SourceLocation | None:
    """The first statement that adds to the variable, or that makes its new value from its old one."""
    if (tree := syntax_of_file(variable.file)) is None:
        return None

    def mentions(node: ast.AST) -> bool:
        return any(variable.name in (getattr(part, "id", None), getattr(part, "attr", None)) for part in ast.walk(node))

    def extends(node: ast.AST) -> bool:
        match node:
            case ast.AugAssign(target):
                return mentions(target)
            case ast.Assign(targets, value):
                stores_item = any(isinstance(target, ast.Subscript) and mentions(target.value) for target in targets)
                return stores_item or (any(map(mentions, targets)) and mentions(value))
            case ast.Call(ast.Attribute(owner, "append" | "appendleft" | "extend" | "insert" | "update" | "add")):
                return mentions(owner)
        return False

    lines = [node.lineno for node in ast.walk(tree) if isinstance(node, ast.stmt | ast.expr) and extends(node)]
    return SourceLocation(variable.file, min(lines)) if lines else None
