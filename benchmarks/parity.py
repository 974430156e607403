"""`make parity ARGS=FOLDER`: other people's modules with free sizes, against eager.

FOLDER is the `generated` folder of jansel/pytorch-jit-paritybench; `benchmarks/paritybench.py` says how to read its
code first. Each module is checked in evaluation mode. Its verdict, `holds`, values and peak are compared with eager's.
"""

import argparse
import math
import re
import signal
import statistics
import sys
import time
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

import metatensor as mt
from benchmarks.paritybench import cases_in
from metatensor.core.trees import leaves
from tests.memory_oracle import real_peak

# A module is passed over if one row of its batch takes more than MOST_FLOPS. Beside that one row, it is asked only
# about sizes that take at most CHEAP_FLOPS.
MOST_FLOPS, CHEAP_FLOPS, MOST_PARAMETERS = 1e10, 3e8, 2e7
MOST_CPU_SECONDS = 60
AXES = {4: ("batch", None, "height", "width"), 5: ("batch", None, "depth", "height", "width")}


class LeftOutError(Exception):
    """Eager gives nothing to compare with."""


class Subject:
    """A module whose inputs have names for their batch and their spatial or sequence sizes."""

    def __init__(self, build, axes=AXES):
        """`build` gives the module, and the positional and keyword arguments of its call. `axes` goes by rank."""
        self._build, self._axes = build, axes
        self.model, *self._arguments = self._built()
        if sum(each.numel() for each in self.model.parameters()) > MOST_PARAMETERS:
            raise LeftOutError("too large")
        self._name_axes(sequence_axis=2)
        if not self.given:
            raise LeftOutError("no tensor among its inputs")
        has_sequences = any(each.ndim == 3 for each in tensors_in(self._arguments))
        if has_sequences and self.eager(self.given | {"seq": self.given["seq"] + 1}) is None:
            self._name_axes(sequence_axis=1)

    def _built(self):
        try:
            model, args, kwargs = self._build()
            model.eval()
        except Exception as error:
            raise LeftOutError("cannot be built") from error
        return model, args, kwargs

    def _name_axes(self, sequence_axis):
        """Inputs share a name where they have the same size in the same role."""
        self.given, self._shapes = {}, {}
        for tensor in tensors_in(self._arguments):
            roles = self._axes.get(tensor.ndim, ["batch", *[None] * tensor.ndim])
            if tensor.ndim == 3:
                roles[sequence_axis] = "seq"
            shape = self._shapes[id(tensor)] = []
            for role, size in zip(roles, tensor.shape):
                name = role if self.given.get(role, size) == size else f"{role}{size}"
                shape.append(name if role else size)
                if role:
                    self.given[name] = size

    def _with_tensors(self, make):
        return torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda each: make(each, self._shapes[id(each)]), self._arguments
        )

    def symbolic_inputs(self):
        return self._with_tensors(lambda each, shape: mt.spec(f"{dtype_name(each)}[{', '.join(map(str, shape))}]"))

    def inputs(self, sizes):
        """Uniform floats, as in the corpus; integers in the range of the given ones; and padding masks."""
        generator = torch.Generator().manual_seed(0)

        def make(tensor, shape):
            shape = [sizes.get(each, each) for each in shape]
            if tensor.is_floating_point():
                return torch.rand(shape, dtype=tensor.dtype, generator=generator)
            if tensor.dtype == torch.bool:
                return torch.arange(shape[-1]) <= torch.randint(shape[-1], (*shape[:-1], 1), generator=generator)
            return torch.randint(tensor.min(), tensor.max() + 1, shape, dtype=tensor.dtype, generator=generator)

        return self._with_tensors(make)

    def twin(self):
        """A call may change a module, so eager gets a new one each time. Some leave weights uninitialised."""
        model = self._built()[0]
        for own, other in zip(held_by(model), held_by(self.model)):
            own.data = other.data.clone()
        return model

    @torch.no_grad()
    def eager(self, sizes):
        """None if the module raises."""
        model, (args, kwargs) = self.twin(), self.inputs(sizes)
        before = random_state()
        try:
            result = model(*args, **kwargs)
        except Exception:
            return None
        return EagerRun([each.detach().numpy() for each in tensors_in(result)], random_state() != before)

    def sizes_to_ask(self):
        """One row of the corpus's own sizes, those themselves, and odd, uneven, larger and the smallest sizes."""

        def sizes(batch, side):
            return {
                name: batch if name.startswith("batch") else side(size, "width" in name)
                for name, size in self.given.items()
            }

        one_row = sizes(1, lambda size, _: size)
        others = [
            self.given,
            sizes(3, lambda size, _: size),
            sizes(2, lambda size, is_width: size + 1 + 2 * is_width),
            sizes(5, lambda size, is_width: size if is_width else size + 3),
            sizes(2, lambda size, _: 2 * size),
            sizes(2, lambda _, is_width: 32 if is_width else 16),
            sizes(3, lambda _, is_width: 2 if is_width else 3),
            sizes(1, lambda *_: 1),
        ]
        flops = self._flops(one_row)
        if flops > MOST_FLOPS:
            raise LeftOutError("too large")
        per_element = flops / math.prod(one_row.values())
        cheap = [each for each in others if per_element * math.prod(each.values()) <= CHEAP_FLOPS]
        return list({tuple(each.values()): each for each in [one_row, *cheap]}.values())

    @torch.no_grad()
    def _flops(self, sizes):
        args, kwargs = self.inputs(sizes)
        try:
            return mt.estimate_memory(self.model, *args, **kwargs).at().flops
        except Exception:
            return 0


@dataclass
class EagerRun:
    outputs: list
    is_random: bool


@dataclass
class Outcome:
    """How one module fared. `misses` has the first of each kind: wrong, crash, undecided, unanswered, values, peak."""

    verdict: str = "none"
    asked: int = 0
    is_random: bool = False
    peak_error: float | None = None
    misses: dict = field(default_factory=dict)


def tensors_in(tree):
    return [each for each in torch.utils._pytree.tree_leaves(tree) if isinstance(each, torch.Tensor)]


def held_by(model):
    attributes = [list(vars(module).values()) for module in model.modules()]
    return tensors_in(attributes)


def dtype_name(tensor):
    return str(tensor.dtype).removeprefix("torch.")


def random_state():
    _, keys, position, *_ = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), keys.tobytes(), position


def described(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def compare(subject, runs, outcome):
    args, kwargs = subject.symbolic_inputs()
    report = mt.check(subject.model, *args, **kwargs)
    working = [(sizes, run) for sizes, run in runs if run is not None]
    outcome.is_random = any(run.is_random for _, run in working)
    outcome.verdict = "sampled" if report.undecided and report._found.is_sampled else report.verdict
    if report.errors:
        outcome.misses["wrong"] = f"a fault, but eager runs: {described(report.errors[0])}"
    elif report.undecided:
        outcome.misses["undecided"] = " ".join(str(report.undecided[0]).split())[:400]
    for sizes, run in runs:
        answer = report.holds(**sizes)
        outcome.asked += 1
        if answer is None:
            outcome.misses.setdefault("unanswered", str(sizes))
        elif answer != (run is not None):
            outcome.misses.setdefault("wrong", f"holds is {answer} at {sizes}")
    program = report.all_paths()
    for sizes, run in working:
        if difference := value_difference(program, subject.inputs(sizes), run):
            outcome.misses.setdefault("values", f"{difference} at {sizes}")
    compare_peak(subject, max((sizes for sizes, _ in working), key=lambda each: math.prod(each.values())), outcome)


def value_difference(program, inputs, run):
    """Of a module that draws random numbers, only shapes and dtypes are compared."""
    args, kwargs = inputs
    try:
        result = program.run(*tensors_in(args), **{name: each for name, each in kwargs.items() if tensors_in(each)})
    except mt.MetaTensorError as error:
        return described(error)
    outputs = [each for each in leaves(result) if isinstance(each, np.ndarray)]
    layouts = [[(each.dtype.name, each.shape) for each in arrays] for arrays in (outputs, run.outputs)]
    if layouts[0] != layouts[1]:
        return f"{layouts[0]}, not {layouts[1]}"
    for ours, eager in zip(outputs, [] if run.is_random else run.outputs):
        scale = np.abs(eager[np.isfinite(eager)]).max(initial=0)
        if not np.allclose(ours, eager, rtol=0, atol=1e-3 * scale + 1e-5, equal_nan=True):
            return f"differs by {np.abs(ours - eager.astype(complex)).max():.1e}, at a scale of {scale:.1e},"
    return ""


def compare_peak(subject, sizes, outcome):
    args, kwargs = subject.symbolic_inputs()
    try:
        ours = mt.estimate_memory(subject.model, *args, **kwargs).at(**sizes).peak
    except mt.MetaTensorError as error:
        outcome.misses["peak"] = described(error)
        return
    model, (args, kwargs) = subject.twin(), subject.inputs(sizes)
    real = real_peak(lambda: model(*args, **kwargs), held=[*held_by(model), *tensors_in((args, kwargs))])
    outcome.peak_error = ours / real - 1
    if abs(outcome.peak_error) > 0.1 and abs(ours - real) > 1 << 16:
        outcome.misses["peak"] = f"{ours:,} bytes, not {real:,}, at {sizes}"


def out_of_time(*_):
    raise KeyboardInterrupt("not done in the time that a module gets")


@torch.no_grad()
def judge(subject, asked=None, most_seconds=MOST_CPU_SECONDS):
    runs = [(sizes, subject.eager(sizes)) for sizes in asked or subject.sizes_to_ask()]
    if all(run is None for _, run in runs):
        raise LeftOutError("fails in eager")
    outcome = Outcome()
    signal.signal(signal.SIGPROF, out_of_time)
    signal.setitimer(signal.ITIMER_PROF, most_seconds)
    try:
        compare(subject, runs, outcome)
    except (Exception, KeyboardInterrupt) as error:
        if isinstance(error, KeyboardInterrupt) and not error.args:
            raise
        outcome.misses["crash"] = described(error)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return outcome


def outcomes_of(cases):
    """Each case's name, with its outcome or the reason why it is left out. Misses are printed as they come."""
    seen = set()
    for case in cases:
        started = time.process_time()
        try:
            if case.source in seen:
                raise LeftOutError("the same as another")
            seen.add(case.source)
            outcome = judge(Subject(case.build))
        except LeftOutError as reason:
            yield case.name, str(reason)
            continue
        for kind, miss in outcome.misses.items():
            print(f"{case.name} ({time.process_time() - started:.1f} s): {kind}: {miss}", flush=True)
        yield case.name, outcome


def summary(results):
    outcomes = [each for each in results if isinstance(each, Outcome)]
    left_out = Counter(each for each in results if isinstance(each, str))
    misses = Counter(kind for each in outcomes for kind in each.misses)
    plain = [each for each in outcomes if not each.is_random]
    equal = sum(not each.misses.keys() & {"values", "crash"} for each in plain)
    errors = [abs(each.peak_error) for each in outcomes if each.peak_error is not None]
    return "\n".join(
        [
            f"{len(outcomes)} modules; left out: {dict(left_out)}",
            f"verdicts: {dict(Counter(each.verdict for each in outcomes))}",
            f"wrong: {misses['wrong']}; crashes: {misses['crash']}",
            f"holds was asked {sum(each.asked for each in outcomes)} times; modules unanswered: {misses['unanswered']}",
            f"eager's values: {equal} of the {len(plain)} that draw no random numbers",
            f"peaks: {len(errors)} compared, {sum(each <= 0.02 for each in errors)} within 2%, "
            f"{sum(each <= 0.1 for each in errors)} within 10%, median {statistics.median(errors or [math.nan]):.2%}",
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("pattern", nargs="?", default="", help="of the names of the cases")
    parser.add_argument("--parts", nargs="+", choices=["tune", "judge"], default=["tune", "judge"])
    options = parser.parse_args()
    if not any(options.folder.glob("test_*.py")):
        parser.error(f"{options.folder} has no files named test_*.py")
    warnings.simplefilter("ignore")
    cases = (case for part in options.parts for case in cases_in(options.folder, part, needs_weights=False))
    results = [each for _, each in outcomes_of(case for case in cases if re.search(options.pattern, case.name))]
    print(summary(results))
    sys.exit(any(each.misses.keys() & {"wrong", "crash"} for each in results if isinstance(each, Outcome)))


if __name__ == "__main__":
    main()
