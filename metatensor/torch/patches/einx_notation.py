"""The part of einx's notation that keeps sizes free: names, numbers, `...`, parentheses and brackets."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple

from ...core.checks import branch
from ...symbolic import Size, product

# For each axis of a tensor, the names of the axes that are flattened into it.
Groups = list[list[str]]

_TOKEN = re.compile(r"\w+\.*|\.\.\.|\S")
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)


class Description(NamedTuple):
    """A call's description, for operands with certain numbers of axes. A 1 in it is an empty group."""

    operands: list[Groups]
    # None if it has no arrow.
    result: Groups | None
    # The axes in brackets.
    marked: set[str]
    # The sizes of the axes that are written as numbers.
    literals: dict[str, int]


class _Unsupported(Exception):
    """The description says more than this module reads."""


def names_in(groups: Groups) -> list[str]:
    """The axes of an operand, with its groups taken apart."""
    return [name for group in groups for name in group]


def parsed(text: str, ranks: Sequence[int]) -> Description | None:
    """Read a description. None if it says more than this module reads, or does not fit the numbers of axes."""
    left, arrow, right = text.partition("->")
    texts, parser = left.split(","), _Parser()
    try:
        # Each `...` stands for as many axes as the first operand that has one leaves over.
        for own, rank in zip(texts, ranks):
            if "..." in own:
                parser.spread = rank - len(_Parser().groups(own))
                break
        operands = [parser.groups(own) for own in texts]
        result = parser.groups(right) if arrow else None
    except _Unsupported:
        return None
    every = [names_in(groups) for groups in (*operands, result or [])]
    if list(map(len, operands)) != list(ranks) or any(len(set(names)) < len(names) for names in every):
        return None
    return Description(operands, result, parser.marked, parser.literals)


class _Parser:
    def __init__(self) -> None:
        self.spread = 0
        self.marked: set[str] = set()
        self.literals: dict[str, int] = {}
        self._serials = count()

    def groups(self, text: str) -> Groups:
        """Read one operand."""
        groups: Groups = []
        opened: list[str] = []
        for token in _TOKEN.findall(text):
            if token in ("(", "["):
                if token == "(" and "(" not in opened:
                    groups.append([])
                opened.append(token)
            elif token in (")", "]"):
                if not opened or opened.pop() + token not in ("()", "[]"):
                    raise _Unsupported
            else:
                for names in self._axes(token, is_marked="[" in opened):
                    if "(" in opened:
                        groups[-1] += names
                    else:
                        groups.append(names)
        if opened or re.search(r"[])]\.", text):
            raise _Unsupported
        return groups

    def _axes(self, token: str, is_marked: bool) -> Groups:
        if token == "1" and not is_marked:
            return [[]]
        if token == "...":
            names = [f"...{index}" for index in range(self.spread)]
        elif token.isascii() and token.isdecimal():
            names = [f"{token}#{next(self._serials)}"]
            self.literals[names[0]] = int(token)
        elif _NAME.fullmatch(token):
            names = [token]
        else:
            raise _Unsupported
        if is_marked:
            self.marked.update(names)
        return [[name] for name in names]


def solving_order(description: Description, given: Sequence[str]) -> list[tuple[str, int, int]] | None:
    """Each axis that is not given, with the operand and the group that tell its size. None if one stays open."""
    known, order = {*given, *description.literals}, list[tuple[str, int, int]]()
    while True:
        before = len(order)
        for operand, groups in enumerate(description.operands):
            for place, group in enumerate(groups):
                if len(unknown := set(group) - known) == 1:
                    order.append((*unknown, operand, place))  # type: ignore[arg-type]
                    known |= unknown
        if len(order) == before:
            break
    is_solved = all(known.issuperset(names_in(groups)) for groups in (*description.operands, description.result or []))
    return order if is_solved else None


def sizes_of(
    description: Description, shapes: Sequence[Sequence[Size]], given: Mapping[str, Size]
) -> dict[str, Size] | None:
    """The size of each axis of a description that has a `solving_order`. None if the shapes do not fit it.

    All sizes must be positive, and einx stretches no axis of size 1.
    """
    sizes: dict[str, Size] = {**given, **description.literals}
    if not all(branch(size > 0, prefer=True) for size in sizes.values()):
        return None
    for name, operand, place in solving_order(description, list(given)) or ():
        whole = shapes[operand][place]
        others = product(sizes[other] for other in description.operands[operand][place] if other != name)
        if not branch((whole % others == 0) & (whole > 0), prefer=True):
            return None
        sizes[name] = whole // others
    axes = [pair for groups, shape in zip(description.operands, shapes) for pair in zip(groups, shape)]
    fit = all(branch(product(sizes[name] for name in group) == size, prefer=True) for group, size in axes)
    return sizes if fit else None
