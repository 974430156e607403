"""What parameters with well-known names usually get. These are only the first guesses, and a trace judges each."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .input_parameters import Missing

# Stands for the dtype of the model's weights.
FLOATS = "floats"


class Form(NamedTuple):
    """A guess at one parameter: a tensor, or with `items` a list of so many."""

    dtype: str
    rank: int
    items: int = 0
    # The names or numbers of its first sizes. An empty one is a size of its own.
    leading: tuple[str, ...] = ()


class _Convention(NamedTuple):
    """The names of a parameter that goes with a model's main input, its forms, and those of the main input."""

    names: str
    forms: Sequence[Form]
    main_forms: Sequence[Form]


_PER_ROW = Form("int64", 1, leading=("batch",))
_TOKENS = Form("int64", 2)
_CONVENTIONS = [
    _Convention(
        r"(\w+_)?edge_index",
        [Form("int64", 2, leading=("2", "edges"))],
        [Form(FLOATS, 2, leading=("nodes",)), Form("int64", 1, leading=("nodes",))],
    ),
    _Convention(r"(\w+_)?(lengths?|lens?)", [_PER_ROW], [Form(FLOATS, 3), _TOKENS, Form(FLOATS, 2), Form(FLOATS, 4)]),
    _Convention(
        r"t|time|time_?steps?",
        [_PER_ROW._replace(dtype=FLOATS), _PER_ROW],
        [Form(FLOATS, 4), Form(FLOATS, 3), Form(FLOATS, 2), _TOKENS],
    ),
    _Convention(
        r"(\w+_)?(hidden|states?)|hx|hc",
        [Form(FLOATS, 3, items=2), Form(FLOATS, 2, items=2)],
        [_TOKENS, Form(FLOATS, 3), Form(FLOATS, 2), Form("int64", 1)],
    ),
]
_LABELS = re.compile(r"(\w+_)?(labels?|targets?)|y|batch")
_INDICES = re.compile(r"(\w+_)?(ids?|idx|tokens|indices|lengths|lens)|attention_mask")


def names_labels(parameter: Missing) -> bool:
    """Whether it may be the class of each row or pixel."""
    return bool(_LABELS.fullmatch(parameter.word))


def names_integers(parameter: Missing) -> bool:
    """Whether it usually holds integers, even where floats would do."""
    return bool(_INDICES.fullmatch(parameter.word))


def conventional_forms(parameters: Sequence[Missing]) -> Iterator[list[tuple[Form, ...]]]:
    """Guesses at all parameters, if one after the first has a well-known name. Each comes in its arrangements."""
    conventions = [None, *map(_convention_of, parameters[1:])]
    for main in next((convention.main_forms for convention in conventions if convention), ()):
        choices: list[Sequence[Form]] = [[main]]
        for parameter, convention in zip(parameters[1:], conventions[1:]):
            is_integer = names_labels(parameter) or names_integers(parameter)
            others = [Form("int64", 1), _TOKENS] * is_integer + [main._replace(leading=())]
            others += [Form(FLOATS, rank) for rank in range(main.rank - 1, 0, -1)]
            choices.append(convention.forms if convention else others)
        yield from map(_arrangements, itertools.product(*choices))


def _convention_of(parameter: Missing) -> _Convention | None:
    found = next((convention for convention in _CONVENTIONS if re.fullmatch(convention.names, parameter.word)), None)
    may_be_list = parameter.is_list or (parameter.annotation is None and not parameter.is_positional)
    return None if found is None or (found.forms[0].items and not may_be_list) else found


def _arrangements(forms: tuple[Form, ...]) -> list[tuple[Form, ...]]:
    """Where one input has a number for each row, the others have the batch first, or after the sequence."""
    if not any(form.leading == _PER_ROW.leading for form in forms):
        return [forms]

    def arranged(form: Form, leading: tuple[str, ...]) -> Form:
        return form if form.leading or form.items else form._replace(leading=leading[-form.rank :])

    return [tuple(arranged(form, leading) for form in forms) for leading in (("batch",), ("", "batch"))]
