"""Terms as a person would write them, in Python's syntax."""

from __future__ import annotations

from itertools import groupby

from .conditions import Cond
from .roundings import divided_by, exponent_of_two
from .sizes import Expr, Monomial, Size, as_atom, of_atom, polynomial, product, split_constant, terms_of
from .term import Atom, Formula, Symbol, Term

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "mod": "%", "pow": "**", "floordiv": "//"}
_RELATIONS = {"eq": "==", "ne": "!=", "ge": ">=", "gt": ">"}
_HUGE = 2**28


def show(term: Formula) -> str:
    """A term or a number as text."""
    if not isinstance(term, Term):
        return repr(term)
    if isinstance(term, Symbol):
        return term.name
    if isinstance(term, Expr):
        return _show_polynomial(term)
    if isinstance(term, Cond):
        return _show_condition(term)
    if term.kind in _INFIX:
        return f" {_INFIX[term.kind]} ".join(map(_show_operand, term.args))
    if isinstance(term, Atom) and (exponent := exponent_of_two(term)) is not None:
        return f"(2 ** {_show_operand(exponent)})"
    if isinstance(term, Atom) and divided_by(term):
        return show(term.args[0])
    if term.kind == "where":
        condition, then, otherwise = map(show, term.args)
        return f"({then} if {condition} else {otherwise})"
    if term.kind == "value":
        return show(term.args[0])
    if term.kind == "extent":
        return f"max({show(term.args[0])}, 1)"
    return f"{term.kind}({', '.join(map(show, term.args))})"


def _show_operand(term: Formula) -> str:
    inner = as_atom(term) if isinstance(term, Expr) else term
    is_plain = inner is not None and not (isinstance(inner, Term) and inner.kind in _INFIX)
    return show(term) if is_plain else f"({show(term)})"


def _show_power(atom: Atom, power: int) -> str:
    return _show_operand(atom) + (f"**{power}" if power > 1 else "")


def _show_term(monomial: Monomial, factor: int) -> str:
    if factor == 1 and len(monomial) == 1:
        return show(monomial[0])
    powers = [_show_power(atom, len(list(copies))) for atom, copies in groupby(monomial)]
    return "*".join(powers if factor == 1 and powers else [str(factor), *powers])


def _as_product(size: Size) -> tuple[str, int] | None:
    """`h*w - 2*h - 2*w` is the text `(h - 2)*(w - 2)` plus the constant -4. None unless two factors are shifted."""
    terms = dict(split_constant(size)[0])
    if len(terms) < 3:
        return None
    leading, factor = next(iter(terms.items()))
    shifts = [terms.get(leading[:index] + leading[index + 1 :], 0) // factor for index in range(len(leading))]
    if factor < 0 or sum(shift != 0 for shift in shifts) < 2 or len(set(leading)) < len(leading):
        return None
    factors = [of_atom(atom) + shift for atom, shift in zip(leading, shifts)]
    rest = size - factor * product(factors)
    if not isinstance(rest, int):
        return None
    return "*".join([*([] if factor == 1 else [str(factor)]), *map(_show_operand, factors)]), rest


def _show_polynomial(size: Expr) -> str:
    if (found := _as_product(size)) is not None and found[1] == 0:
        return found[0]
    terms = sorted(size.terms, key=lambda term: term[1] < 0)
    (monomial, factor), *others = terms
    if factor == -1 and len(monomial) == 1:
        text = "-" + _show_operand(monomial[0])
    else:
        text = ("-" if factor < 0 else "") + _show_term(monomial, abs(factor))
    return text + "".join(f" {'-' if k < 0 else '+'} {_show_term(monomial, abs(k))}" for monomial, k in others)


def sides(condition: Cond) -> tuple[Size, str, Size]:
    """A comparison with 0 rearranged so that no term is negative and the constant stands on the right."""
    size, sign = condition.args[0], _RELATIONS[condition.kind]
    if all(factor < 0 for _, factor in split_constant(size)[0]):
        size = -size
        if sign == ">=":
            sign = "<="
    left = polynomial(term for term in terms_of(size) if term[0] and term[1] > 0)
    return left, sign, left - size


def _power_of_two(size: Size) -> Size | None:
    """The `n` of `2**32 % n`, which is 0 just if `n` is a power of two, for any length that a tensor has."""
    atom = as_atom(size)
    top, bottom = atom.args if atom is not None and atom.kind == "mod" else (None, None)
    return bottom if isinstance(top, int) and top >= _HUGE and top.bit_count() == 1 else None


def _show_condition(condition: Cond) -> str:
    kind, args = condition.kind, condition.args
    if kind in ("and", "or"):
        parts = [f"({show(part)})" if part.kind in ("and", "or") else show(part) for part in args]
        return f" {kind} ".join(sorted(parts))
    if kind == "not":
        return f"not ({show(args[0])})"
    if kind.startswith("real_"):
        return f"{show(args[0])} {_RELATIONS[kind.removeprefix('real_')]} {show(args[1])}"
    if kind in ("eq", "ne") and (length := _power_of_two(args[0])) is not None:
        return f"{_show_operand(length)} is {'a' if kind == 'eq' else 'no'} power of two"
    for size, sign in (args[0], _RELATIONS[kind]), (-args[0], _RELATIONS[kind].replace(">", "<")):
        if (found := _as_product(size)) is not None:
            return f"{found[0]} {sign} {-found[1]}"
    left, sign, right = sides(condition)
    return f"{show(left)} {sign} {show(right)}"
