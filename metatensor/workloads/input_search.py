"""Finding inputs for a target that was given none, by tracing it with free sizes in various ranks and dtypes."""

from __future__ import annotations

import ast
import heapq
import inspect
import io
import itertools
import shlex
import textwrap
import typing
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..analysis.check.annotated_arrays import is_array
from ..analysis.check.verdict import Finding
from ..analysis.paths.explorer import Path, PathExplorer, error_of
from ..core.operators import Returns
from ..runtime import log
from ..symbolic import SpecError, UndecidedError
from ..tracing.frontend import unmarked
from ..tracing.target import TraceTarget
from .input_readings import Reading, Slot, reading_of, usual_texts

_MOST_TRIALS = 200
# With more free sizes than this, broadcasting and reshaping give the solver much work.
_MOST_SIZES = 12
# The trials that are spent on finding a batch for all inputs, once some inputs work.
_MOST_TRIALS_FOR_BATCH = 32
_USUAL_RANKS = (4, 2, 3, 1, 5)
# Hardly a layer is made for this rank, so a model that takes it takes any number of leading axes.
_ANY_RANK = 6
_LIST_LENGTHS = (2, 1, 3, 4, 5)
_PLAIN_VALUES = {bool: False, int: 2, float: 1.0}

Build = Callable[[Sequence[str], Sequence[str]], TraceTarget]


class InferredInputs(NamedTuple):
    """The texts of `--input` and `--arg`, and the sentences that say so."""

    inputs: list[str]
    args: list[str]
    sentences: list[str]


class _Form(NamedTuple):
    """A guess at one parameter: a tensor, or with `items` a list of so many."""

    dtype: str
    rank: int
    items: int = 0


@dataclass(frozen=True)
class _Trial:
    """A form for each parameter. With `shares_sizes`, all tensors have the same size on the same axis."""

    forms: tuple[_Form, ...]
    shares_sizes: bool = False

    def with_form(self, index: int, form: _Form) -> _Trial:
        return replace(self, forms=(*self.forms[:index], form, *self.forms[index + 1 :]))

    def shifted(self, by: int) -> _Trial:
        """The trial with more or fewer axes in each tensor that has any."""
        return replace(self, forms=tuple(form._replace(rank=form.rank and form.rank + by) for form in self.forms))


class Missing(NamedTuple):
    """A parameter that needs a value, or an item of one, such as `batch.image`."""

    name: str
    annotation: Any = None
    is_positional: bool = False


def missing_parameters(function: Callable[..., Any], given: Collection[str]) -> list[Missing]:
    """The parameters that need a value, with their annotations resolved. None do if jaxtyping describes them all."""
    own = unmarked(function)
    own = inspect.unwrap(getattr(own, "forward", own))
    try:
        parameters = [each for each in inspect.signature(own).parameters.values() if each.name not in given]
    except (TypeError, ValueError):
        return []
    with suppress(Exception):
        hints = typing.get_type_hints(own)
        parameters = [parameter.replace(annotation=hints.get(parameter.name)) for parameter in parameters]
    if any(is_array(parameter.annotation) for parameter in parameters):
        return []
    parameters = [parameter for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]
    required = [each for each in parameters if each.default is each.empty and each.kind is not each.VAR_POSITIONAL]
    # A module that requires nothing, as with `input_ids=None`, still has its first parameter for its input.
    is_module = hasattr(unmarked(function), "forward") and not given
    takes_input = is_module and parameters and parameters[0].default in (None, inspect.Parameter.empty)
    missing = []
    for parameter in required or (parameters[:1] if takes_input else []):
        is_positional = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL)
        items = [Missing(f"{parameter.name}.{key}") for key in _keys_read(own, parameter.name) if not is_positional]
        missing += items or [Missing(parameter.name, parameter.annotation, is_positional)]
    return missing


def _keys_read(function: Callable[..., Any], parameter: str) -> list[str]:
    """The keys that a function's source reads as `parameter["key"]`, unless it gives the parameter a new value."""
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
    except (OSError, TypeError, SyntaxError):
        return []
    read, written = {}, set()
    for node in nodes:
        match node:
            case ast.Name(name, ast.Store()) if name == parameter:
                return []
            case ast.Subscript(ast.Name(name), ast.Constant(str(key)), context) if name == parameter:
                if isinstance(context, ast.Store):
                    written.add((node.lineno, key))
                elif key.isidentifier():
                    read[node.lineno, node.col_offset] = key
    # A key that an earlier line has written is no input.
    keys = [key for (line, _), key in sorted(read.items()) if not any(at < line and own == key for at, own in written)]
    return list(dict.fromkeys(keys))


def infer_inputs(parameters: Sequence[Missing], build: Build, floats: str, device: str) -> InferredInputs:
    """The most general inputs that work. `build` makes the call from texts, and `floats` is the weights' dtype."""
    plain = [parameter for parameter in parameters if _plain_value(parameter) is not None]
    args = [f"{parameter.name}={_plain_value(parameter)}" for parameter in plain]
    tensors = [parameter for parameter in parameters if parameter not in plain]
    if not tensors:
        raise SpecError(f"there is no value for {plain[0].name}; give one, such as --arg {args[0]}")
    search = _Search(tensors, lambda inputs: build(inputs, args), floats, device)
    # What the model prints or warns of belongs to the input that is chosen, and not to each that is tried.
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        best, others = search.best_and_others()
    sentences = [f"No input was given, so it was inferred by tracing:\n{_flags(best, args)}"]
    if others:
        sentences.append(f"These work too: {'; '.join(others)}")
    return InferredInputs(best, args, sentences)


def _plain_value(parameter: Missing) -> object:
    return next((value for kind, value in _PLAIN_VALUES.items() if parameter.annotation is kind), None)


def _is_list(parameter: Missing) -> bool:
    return (typing.get_origin(parameter.annotation) or parameter.annotation) in (list, tuple, Sequence)


def _flags(inputs: Sequence[str], args: Sequence[str] = ()) -> str:
    words = [*[("--input", text) for text in inputs], *[("--arg", text) for text in args]]
    return shlex.join(itertools.chain(*words))


def _computed(path: Path) -> int:
    return sum(node.call.operator.returns is not Returns.VIEW for node in path.graph.nodes)


class _Search:
    """Tries the usual forms. Then it changes one parameter at a time, from the trial that got furthest."""

    def __init__(
        self, parameters: Sequence[Missing], build: Callable[[Sequence[str]], TraceTarget], floats: str, device: str
    ) -> None:
        self._parameters, self._build, self._device = parameters, build, device
        self._dtypes = (floats, "int64", "bool")
        self._by_position = any(parameter.is_positional for parameter in parameters)
        self._tried: dict[_Trial, tuple[PathExplorer, Path]] = {}
        self._readings: dict[_Trial, Reading] = {}

    def best_and_others(self) -> tuple[list[str], list[str]]:
        """The most general inputs that work, and in words the others, which differ in their number of axes."""
        best, others = self._best_shift(self._with_floats(self._first_working()))
        if not (self._reading(best).shares_batch or self._reading(best).is_reduced) and len(best.forms) > 1:
            working = filter(self._works, itertools.islice(self._other_ranks(best), _MOST_TRIALS_FOR_BATCH))
            if (aligned := next((trial for trial in working if self._reading(trial).shares_batch), None)) is not None:
                best, others = self._best_shift(self._with_floats(aligned))
        return self._loosened(best).texts, others

    def _other_ranks(self, trial: _Trial) -> Iterator[_Trial]:
        """The trials in which the other inputs have no more axes than the first, as an image's time step does."""
        first, *others = trial.forms
        for rank in 4, 3, 2, 5:
            for ranks in itertools.product(range(1, rank + 1), repeat=len(others)):
                forms = [form._replace(rank=own) for form, own in zip(others, ranks)]
                yield _Trial((first._replace(rank=rank), *forms))

    def _best_shift(self, found: _Trial) -> tuple[_Trial, list[str]]:
        """The best of the trials with more or fewer axes in all tensors, and in words the others that work."""
        ranks = [form.rank for form in found.forms if form.rank] or [_ANY_RANK]
        *shifted, highest = [found.shifted(by) for by in range(min(0, 1 - min(ranks)), _ANY_RANK - max(ranks) + 1)]
        working = filter(self._works, shifted or [found])
        if shifted and self._works(highest):
            # More axes are no more general here, so the fewest that include a batch will do.
            with_batch = (trial for trial in working if self._reading(trial).has_batch)
            best = next(with_batch, None) or next(filter(self._works, [*shifted[1:], found]))
            return best, ["the same with more leading axes"]
        best, *others = sorted(working, key=self._generality, reverse=True)
        return best, [_flags(self._reading(other).texts) for other in others]

    def _reading(self, trial: _Trial) -> Reading:
        if trial not in self._readings:
            self._readings[trial] = reading_of(self._slots(trial), *self._tried[trial], self._build)
        return self._readings[trial]

    def _generality(self, trial: _Trial) -> tuple[bool, bool, int]:
        reading = self._reading(trial)
        return reading.shares_batch, reading.has_batch, reading.freedom

    def _loosened(self, trial: _Trial) -> Reading:
        """The reading in which the tensors share only the sizes that they must, as keys and queries do."""
        apart = replace(trial, shares_sizes=False)
        is_cheap = sum(len(slot.sizes) for slot in self._slots(apart)) <= _MOST_SIZES
        return self._reading(max([trial, apart], key=self._generality) if is_cheap and self._works(apart) else trial)

    def _first_working(self) -> _Trial:
        # Each entry is a trial, behind how far the trial that it was made from got. The usual ones come first.
        order = itertools.count()
        waiting = [(-float("inf"), next(order), trial) for trial in self._usual_trials()]
        while waiting and len(self._tried) < _MOST_TRIALS:
            *_, trial = heapq.heappop(waiting)
            if trial in self._tried:
                continue
            if self._works(trial):
                return trial
            for neighbour in self._neighbours(trial):
                heapq.heappush(waiting, (-self._progress(trial), next(order), neighbour))
        raise self._failure()

    def _failure(self) -> UndecidedError:
        """The error of the trial that got furthest, in sizes with usual names."""
        # Views do not count, since a layer takes more of them for an input without a batch.
        furthest = max(self._tried, key=lambda trial: _computed(self._tried[trial][1]))
        texts = usual_texts(self._slots(furthest))
        error = error_of(PathExplorer(self._build(texts)).furthest_path()) or error_of(self._tried[furthest][1])
        assert error is not None
        failure = UndecidedError(
            f"no input was found that works; the best one gives {Finding(error, {})}\n\n"
            f"The model has a fault, or it needs another --input. Of {len(self._tried)} that were tried, this got "
            f"furthest:\n  {_flags(texts)}"
        )
        failure.__cause__ = error
        return failure

    def _with_floats(self, trial: _Trial) -> _Trial:
        """The trial with floats wherever they work too. One input of indices does not make the others integers."""
        for index, form in enumerate(trial.forms):
            changed = trial.with_form(index, form._replace(dtype=self._dtypes[0]))
            trial = changed if self._works(changed) else trial
        return trial

    def _usual_trials(self) -> Iterator[_Trial]:
        """The same form for all parameters. Then floats with labels, lengths or a mask in the last place."""
        items = [_LIST_LENGTHS[0] if _is_list(parameter) else 0 for parameter in self._parameters]
        sharing = (True, False) if len(items) > 1 or any(items) else (False,)
        for dtype, shares_sizes, rank in itertools.product(self._dtypes[:2], sharing, _USUAL_RANKS):
            yield _Trial(tuple(_Form(dtype, rank, count) for count in items), shares_sizes)
        if len(items) > 1:
            for rank, dtype in itertools.product((2, 3, 4), self._dtypes[1:]):
                floats = _Trial(tuple(_Form(self._dtypes[0], rank, count) for count in items))
                for fewer in rank - 1, 1:
                    yield floats.with_form(len(items) - 1, _Form(dtype, fewer, items[-1]))

    def _neighbours(self, trial: _Trial) -> Iterator[_Trial]:
        """The trials that differ in one parameter. The later ones are more often masks, labels or states."""
        positions = reversed(range(len(trial.forms)))
        for dtype, rank, index in itertools.product(self._dtypes, (*_USUAL_RANKS, 0), positions):
            form = trial.forms[index]
            counts = _LIST_LENGTHS if (dtype, rank) == form[:2] and not self._by_position else (form.items,)
            for items in counts:
                yield _Trial(trial.forms).with_form(index, _Form(dtype, rank, items))

    def _slots(self, trial: _Trial) -> list[Slot]:
        slots: list[Slot] = []
        for parameter, form in zip(self._parameters, trial.forms):
            for name in [f"{parameter.name}.{item}" for item in range(form.items)] or [parameter.name]:
                owner = "size" if trial.shares_sizes else name.replace(".", "_")
                sizes = tuple(f"{owner}_{axis}" for axis in range(form.rank))
                slots.append(Slot(name, not self._by_position, form.dtype, sizes, self._device))
        return slots

    def _texts(self, trial: _Trial) -> list[str]:
        return [slot.text for slot in self._slots(trial)]

    def _works(self, trial: _Trial) -> bool:
        if trial not in self._tried:
            explorer = PathExplorer(self._build(self._texts(trial)))
            self._tried[trial] = explorer, explorer.furthest_path()
            log.debug(__name__, "tried %s: %r", self._texts(trial), self._tried[trial][1].error)
        return error_of(self._tried[trial][1]) is None

    def _progress(self, trial: _Trial) -> int:
        return len(self._tried[trial][1].graph.nodes)
