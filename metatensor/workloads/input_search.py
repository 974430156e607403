"""Finding inputs for a target that was given none, by tracing it with free sizes in various ranks and dtypes."""

from __future__ import annotations

import heapq
import io
import itertools
import re
import shlex
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..analysis.check.verdict import Finding
from ..analysis.paths.explorer import Path, PathExplorer, error_of
from ..core.operators import Returns
from ..runtime import log
from ..symbolic import SpecError, UndecidedError
from ..tracing.target import TraceTarget
from .input_conventions import FLOATS, Form, conventional_forms, names_integers, names_labels
from .input_parameters import Missing
from .input_readings import Reading, Slot, reading_of, usual_texts
from .kept_guesses import KeptGuesses, kept_guesses

_MOST_TRIALS = 200
# Inputs that worked at the last save mostly fail because of a fault, which no search mends.
_MOST_TRIALS_AFTER_EDIT = 24
# With more free sizes than this, broadcasting and reshaping give the solver much work.
_MOST_SIZES = 12
# The trials that are spent on finding a batch for all inputs, once some inputs work.
_MOST_TRIALS_FOR_BATCH = 32
_MOST_CONVENTIONAL_TRIALS = 24
_USUAL_RANKS = (4, 2, 3, 1, 5)
# Hardly a layer is made for this rank, so a model that takes it takes any number of leading axes.
_ANY_RANK = 6
_LIST_LENGTHS = (2, 1, 3, 4, 5)
_LIST_FOR_TENSOR = re.compile("'list' object has no attribute|must be Tensor, not list")
_PLAIN_VALUES = {bool: False, int: 2, float: 1.0}

Build = Callable[[Sequence[str], Sequence[str]], TraceTarget]


class InferredInputs(NamedTuple):
    """The texts of `--input` and `--arg`, and the sentences that say so."""

    inputs: list[str]
    args: list[str]
    sentences: list[str]


@dataclass(frozen=True)
class _Trial:
    """A form for each parameter. With `shares_sizes`, all tensors have the same size on the same axis."""

    forms: tuple[Form, ...]
    shares_sizes: bool = False

    def with_form(self, index: int, form: Form) -> _Trial:
        return replace(self, forms=(*self.forms[:index], form, *self.forms[index + 1 :]))

    def shifted(self, by: int) -> _Trial:
        """The trial with more or fewer axes in each tensor that has any."""
        return replace(self, forms=tuple(form._replace(rank=form.rank and form.rank + by) for form in self.forms))


class _Guess(NamedTuple):
    """The trial that was chosen, and the pattern of its reading."""

    trial: _Trial
    pattern: str


def infer_inputs(
    target: Hashable, parameters: Sequence[Missing], build: Build, floats: str, device: str
) -> InferredInputs:
    """The most general inputs that work. `build` makes the call from texts, and `floats` is the weights' dtype."""
    plain = [parameter for parameter in parameters if _plain_value(parameter) is not None]
    args = [f"{parameter.name}={_plain_value(parameter)}" for parameter in plain]
    tensors = [parameter for parameter in parameters if parameter not in plain]
    if not tensors:
        raise SpecError(f"there is no value for {plain[0].name}; give one, such as --arg {args[0]}")
    search = _Search(tensors, lambda inputs: build(inputs, args), floats, device)
    kept, key = kept_guesses.get() or KeptGuesses(), (target, *[parameter.name for parameter in tensors], floats)
    # What the model prints or warns of belongs to the input that is chosen, and not to each that is tried.
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        earlier = kept.earlier.get(key)
        is_kept = earlier is not None and search.confirms(earlier)
        trial, others = (earlier.trial, []) if earlier and is_kept else search.best_and_others()
        best = search.reading(trial)
    kept.found[key] = _Guess(trial, best.pattern)
    how = "its ranks and dtypes were kept from an earlier save" if is_kept else "it was inferred by tracing"
    sentences = [f"No input was given, so {how}:\n{_flags(best.texts, args)}"]
    if best.has_examples:
        sentences.append("Lazy layers take their sizes from the input, so its numbers are only examples.")
    if others:
        sentences.append(f"These work too: {'; '.join(others)}")
    return InferredInputs(best.texts, args, sentences)


def _plain_value(parameter: Missing) -> object:
    return next((value for kind, value in _PLAIN_VALUES.items() if parameter.annotation is kind), None)


def _flags(inputs: Sequence[str], args: Sequence[str] = ()) -> str:
    words = [*[("--input", text) for text in inputs], *[("--arg", text) for text in args]]
    return shlex.join(itertools.chain(*words))


def _computed(path: Path) -> int:
    return sum(node.call.operator.returns is not Returns.VIEW for node in path.graph.nodes)


def _is_misspelling(error: Exception | None) -> bool:
    """Whether the code uses a name that does not exist, which no input mends."""
    return isinstance(error, NameError) or (isinstance(error, AttributeError) and hasattr(error.obj, "forward"))


def _refuses_list(error: Exception | None) -> bool:
    return isinstance(error, TypeError | AttributeError) and bool(_LIST_FOR_TENSOR.search(str(error)))


class _Search:
    """Tries what the names suggest, and the usual forms. Then it varies the trial that got furthest."""

    def __init__(
        self, parameters: Sequence[Missing], build: Callable[[Sequence[str]], TraceTarget], floats: str, device: str
    ) -> None:
        self._parameters, self._build, self._device = parameters, build, device
        self._dtypes = (floats, "int64", "bool")
        self._by_position = any(parameter.is_positional for parameter in parameters)
        self._tried: dict[_Trial, tuple[PathExplorer, Path]] = {}
        self._readings: dict[_Trial, Reading] = {}
        # The positions of the parameters that were found to take no list.
        self._tensors_only: set[int] = set()
        self._failed_guess: _Trial | None = None

    def confirms(self, earlier: _Guess) -> bool:
        """Whether a guess from before an edit works, with the same sizes free. If it fails, the search is short."""
        if self._works(earlier.trial):
            return self.reading(earlier.trial).pattern == earlier.pattern
        self._failed_guess = earlier.trial
        return False

    def best_and_others(self) -> tuple[_Trial, list[str]]:
        """The most general inputs that work, and in words the others, which differ in their number of axes."""
        if (conventional := self._conventional()) is not None:
            return conventional, []
        best, others = self._best_shift(self._with_floats(self._first_working()))
        if not (self.reading(best).shares_batch or self.reading(best).is_reduced) and len(best.forms) > 1:
            working = filter(self._works, itertools.islice(self._other_ranks(best), _MOST_TRIALS_FOR_BATCH))
            if (aligned := next((trial for trial in working if self.reading(trial).shares_batch), None)) is not None:
                best, others = self._best_shift(self._with_floats(aligned))
        refined = self._with_labels(self._with_free_sizes(self._loosened(best)))
        return self._with_integers(refined), others if refined.forms == best.forms else []

    def _with_free_sizes(self, trial: _Trial) -> _Trial:
        """The trial with one more axis in an input whose sizes are all fixed, if that frees some."""
        for index, form in enumerate(trial.forms):
            reading = self.reading(trial)
            sizes = next((slot.sizes for slot in reading.slots if slot.name == self._parameters[index].name), ())
            if not (reading.has_batch and sizes and all(size.isdigit() for size in sizes)):
                continue
            changed = _Trial(trial.forms).with_form(index, form._replace(rank=form.rank + 1))
            if self._works(changed) and self.reading(changed).freedom > reading.freedom:
                trial = changed
        return trial

    def _with_integers(self, trial: _Trial) -> _Trial:
        """The trial with integers for ids, lengths and masks of tokens, where those work."""
        for index, form in enumerate(trial.forms):
            changed = trial.with_form(index, form._replace(dtype="int64"))
            if names_integers(self._parameters[index]) and form.rank <= 2 and self._works(changed):
                trial = changed
        return trial

    def _conventional(self) -> _Trial | None:
        """The first guess from the parameters' names that works, and not only as some sizes happen to broadcast."""
        for arrangements in itertools.islice(conventional_forms(self._parameters), _MOST_CONVENTIONAL_TRIALS):
            trials = [_Trial(tuple(map(self._in_own_dtype, forms))) for forms in arrangements]
            if natural := [trial for trial in trials if self._works(trial) and self.reading(trial).is_natural]:
                return max(natural, key=lambda trial: self.reading(trial).simplicity)
        # They would mislead the search, and use up its trials.
        self._tried = {trial: paths for trial, paths in self._tried.items() if trial == self._failed_guess}
        return None

    def _in_own_dtype(self, form: Form) -> Form:
        return form._replace(dtype=self._dtypes[0]) if form.dtype == FLOATS else form

    def _with_labels(self, trial: _Trial) -> _Trial:
        """The trial with classes for labels, where a loss takes those as well as probabilities."""
        for index, form in enumerate(trial.forms):
            if index and names_labels(self._parameters[index]) and form.dtype != "int64" and form.rank > 1:
                fewer = form._replace(rank=form.rank - 1)
                classes = _Trial(trial.forms).with_form(index, fewer._replace(dtype="int64"))
                if self._works(classes) and not self._works(classes.with_form(index, fewer)):
                    trial = classes
        return trial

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
            with_batch = (trial for trial in working if self.reading(trial).has_batch)
            best = next(with_batch, None) or next(filter(self._works, [*shifted[1:], found]))
            return best, ["the same with more leading axes"]
        best, *others = sorted(working, key=self._generality, reverse=True)
        # One without a free size works by coincidence, or is a single row.
        return best, [_flags(reading.texts) for reading in map(self.reading, others) if reading.freedom]

    def reading(self, trial: _Trial) -> Reading:
        """The inputs of a trial that works, as a person would write them."""
        if trial not in self._readings:
            self._readings[trial] = reading_of(self._slots(trial), *self._tried[trial], self._build)
        return self._readings[trial]

    def _generality(self, trial: _Trial) -> tuple[bool, bool, int]:
        reading = self.reading(trial)
        return reading.shares_batch, reading.has_batch, reading.freedom

    def _loosened(self, trial: _Trial) -> _Trial:
        """The trial in which the tensors share only the sizes that they must, as keys and queries do."""
        apart = replace(trial, shares_sizes=False)
        is_cheap = sum(len(slot.sizes) for slot in self._slots(apart)) <= _MOST_SIZES
        return max([trial, apart], key=self._generality) if is_cheap and self._works(apart) else trial

    def _first_working(self) -> _Trial:
        # Each entry is a trial, behind how far the trial that it was made from got. The usual ones come first.
        order = itertools.count()
        first = filter(None, [self._failed_guess, *self._usual_trials()])
        waiting, seen = [((-float("inf"), 0), next(order), trial) for trial in first], set[_Trial]()
        while waiting and len(seen) < (_MOST_TRIALS_AFTER_EDIT if self._failed_guess else _MOST_TRIALS):
            *_, trial = heapq.heappop(waiting)
            lists = {index for index, form in enumerate(trial.forms) if form.items}
            if trial in seen or lists & self._tensors_only:
                continue
            seen.add(trial)
            if self._works(trial):
                return trial
            path = self._tried[trial][1]
            if len(lists) == 1 and _refuses_list(path.error) and not self._parameters[min(lists)].is_list:
                self._tensors_only |= lists
            elif not _is_misspelling(path.error):
                rank = -_computed(path), -len(path.graph.nodes)
                for neighbour in itertools.chain(self._regrouped(trial), self._neighbours(trial)):
                    heapq.heappush(waiting, (rank, next(order), neighbour))
        raise self._failure()

    def _failure(self) -> UndecidedError:
        """The error of the trial that got furthest, in sizes with usual names."""
        # Views do not count, since a layer takes more of them for an input without a batch.
        furthest = max(self._tried, key=lambda trial: _computed(self._tried[trial][1]))
        texts = usual_texts(self._slots(furthest))
        error = error_of(PathExplorer(self._build(texts)).furthest_path()) or error_of(self._tried[furthest][1])
        assert error is not None
        short = " The search was short, since an earlier save's input stopped working." if self._failed_guess else ""
        failure = UndecidedError(
            f"no input was found that works; the best one gives {Finding(error, {})}\n\n"
            f"The model has a fault, or it needs another --input.{short} Of {len(self._tried)} that were tried, "
            f"this got furthest:\n  {_flags(texts)}"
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
        items = [_LIST_LENGTHS[0] if parameter.is_list else 0 for parameter in self._parameters]
        sharing = (True, False) if len(items) > 1 or any(items) else (False,)
        for dtype, shares_sizes, rank in itertools.product(self._dtypes[:2], sharing, _USUAL_RANKS):
            yield _Trial(tuple(Form(dtype, rank, count) for count in items), shares_sizes)
        if len(items) > 1:
            for rank, dtype in itertools.product((2, 3, 4), self._dtypes[1:]):
                floats = _Trial(tuple(Form(self._dtypes[0], rank, count) for count in items))
                for fewer in rank - 1, 1:
                    yield floats.with_form(len(items) - 1, Form(dtype, fewer, items[-1]))

    def _regrouped(self, trial: _Trial) -> Iterator[_Trial]:
        """The trials with one rank for all floats and a lower one for the rest, as features and indices have."""
        is_float = [form.dtype == self._dtypes[0] for form in trial.forms]
        if len(trial.forms) > 2 and any(is_float) and not all(is_float):
            for floats, others in (2, 1), (4, 1), (3, 2), (3, 1):
                ranks = [floats if own else others for own in is_float]
                yield _Trial(tuple(form._replace(rank=rank) for form, rank in zip(trial.forms, ranks)))

    def _neighbours(self, trial: _Trial) -> Iterator[_Trial]:
        """The trials that differ in one parameter. The later ones are more often masks, labels or states."""
        positions = reversed(range(len(trial.forms)))
        for dtype, rank, index in itertools.product(self._dtypes, (*_USUAL_RANKS, 0), positions):
            form = trial.forms[index]
            counts = _LIST_LENGTHS if (dtype, rank) == form[:2] and not self._by_position else (form.items,)
            for items in counts:
                yield _Trial(trial.forms).with_form(index, Form(dtype, rank, items))

    def _slots(self, trial: _Trial) -> list[Slot]:
        slots: list[Slot] = []
        for parameter, form in zip(self._parameters, trial.forms):
            for name in [f"{parameter.name}.{item}" for item in range(form.items)] or [parameter.name]:
                owner = "size" if trial.shares_sizes else name.replace(".", "_")
                given = itertools.zip_longest(range(form.rank), form.leading)
                sizes = tuple(size or f"{owner}_{axis}" for axis, size in given)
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
