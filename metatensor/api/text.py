"""How results print."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping, Sequence

from ..analysis.check.constraints import LONGEST_LINE, Constraint
from ..analysis.check.loop_sampling import Sample
from ..analysis.check.verdict import Finding, Verdict
from ..analysis.memory.breakdown import MemoryAtSizes
from ..analysis.memory.budgets import show_bytes
from ..analysis.memory.remedies import CAUSES, Remedy
from ..analysis.memory.summary import summarize
from ..analysis.rows.independence import Independence
from ..core.memory_annotations import KV_CACHE
from ..graph.graph import Graph, show_sizes
from ..hardware import evidence
from ..symbolic.limits import current_limits
from ..tracing.model_warnings import ModelWarning
from ..values.read_inputs import read_as_numbers

_MAX_TENSORS = 6
_MOST_GAPS_BEHIND_GUESSES = 3
_WIDTH = 118
MODELLED = (
    "CUDA figures are modelled, not measured. The model was compared with others' published peaks of "
    f"{'; '.join(evidence.COMPARED)}. Only roughly: {'; '.join(evidence.ROUGHLY_COMPARED)}. "
    f"Not at all: {'; '.join(evidence.NOT_COMPARED)}."
)


def table(rows: Sequence[Sequence[object]], indent: str = "  ") -> list[str]:
    """Lines with the cells in columns."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return [(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths))).rstrip() for row in cells]


def show_seconds(seconds: float) -> str:
    """Format a time, such as `1.25 s` or `830 ms`."""
    if seconds >= 0.9995:
        return f"{seconds:.3g} s" if seconds < 999.5 else f"{seconds:,.0f} s"
    return f"{seconds * 1e3:.3g} ms"


def signature(graph: Graph) -> str:
    """Format a graph's name and inputs, such as `Net(x: float32[batch, 8])`."""
    inputs = [f"{given.name}: {given.value}" for given in graph.user_inputs]
    shown = inputs if len(inputs) <= _MAX_TENSORS else [*inputs[:2], f"and {len(inputs) - 2} more"]
    return f"{graph.name}({', '.join(shown)})"


def _output_lines(graph: Graph) -> list[str]:
    rows = [(name or "output", value) for name, value in graph.output_values.items()]
    lines = table(rows[:_MAX_TENSORS])
    if len(rows) > _MAX_TENSORS:
        lines.append(f"  and {len(rows) - _MAX_TENSORS} more; --json lists them all")
    return lines


def headline(verdict: Verdict) -> str:
    """The verdict in one line, with its first warning."""
    if verdict.errors or not verdict.warnings:
        return _plain_headline(verdict)
    first, *others = verdict.warnings
    more = f", and {len(others)} more" if others else ""
    return f"{_plain_headline(verdict)}; WARNING: {textwrap.shorten(first.summary, 100, placeholder=' ...')}{more}"


def warning_text(warning: ModelWarning) -> str:
    return "\n  ".join(part for part in (warning.summary, warning.detail, warning.place.with_source()) if part)


def _plain_headline(verdict: Verdict) -> str:
    if verdict.errors and not verdict.symbols:
        return "fault: the model fails on these inputs"
    if verdict.errors:
        fails_everywhere = any(constraint.test is False for constraint in verdict.requirements)
        return "fault: the model works for no size" if fails_everywhere else "fault: the model fails"
    if verdict.is_sampled:
        return f"undecided: {_samples_text(verdict)}; not proved"
    if verdict.undecided:
        return "undecided: no fault was found, but some sizes are not covered"
    if verdict.requirements:
        return "ok: works for the sizes that meet these constraints"
    return "ok: works for all sizes" if verdict.symbols else "ok: works on these inputs"


def _samples_text(verdict: Verdict) -> str:
    working = [sample.sizes for sample in verdict.samples if sample.error is None]
    count = "all" if len(working) == len(verdict.samples) else f"{len(working)} of"
    varied = [{name: sample.sizes[name] for name in verdict.pinned} for sample in verdict.samples]
    largest = max(varied, key=lambda sizes: math.prod(sizes.values()))
    return f"works at {count} {len(verdict.samples)} sizes tried, up to {show_sizes(largest)}"


def _series(samples: Sequence[Sample], shown: Sequence[str]) -> str:
    """Samples as `n = 1, 2, 3 with b=2; b = n = 4, 8`, naming only the `shown` sizes."""
    series: dict[tuple[str, str], list[str]] = {}
    for sizes, varied in [(sample.sizes, sample.varied) for sample in samples]:
        alike = [name for name in varied if sizes[name] == sizes[varied[0]]]
        rest = show_sizes({name: sizes[name] for name in shown if name not in alike})
        series.setdefault((" = ".join(alike), rest and f" with {rest}"), []).append(str(sizes[varied[0]]))
    return "; ".join(f"{names} = {', '.join(values)}{rest}" for (names, rest), values in series.items())


def _sample_lines(verdict: Verdict) -> list[str]:
    failing = [sample for sample in verdict.samples if sample.error is not None]
    # The sizes that were not varied are shown where they may decide the outcome.
    others_matter = bool(failing or verdict.requirements)
    others = {
        show_sizes({name: size for name, size in sample.sizes.items() if name not in verdict.pinned})
        for sample in verdict.samples
    }

    def listed(samples: Sequence[Sample]) -> str:
        return _series(samples, list(samples[0].sizes) if len(others) > 1 and others_matter else verdict.pinned)

    lines = []
    if working := [sample for sample in verdict.samples if sample.error is None]:
        lines.append(_wrapped(f"works at {listed(working)}"))
    if failing:
        assert failing[0].error is not None
        lines.append(_wrapped(f"fails at {listed(failing)}"))
        lines.append(textwrap.indent(str(Finding(failing[0].error, failing[0].sizes)), "    "))
    if len(others) == 1 and others_matter and (shared := others.pop()):
        lines.append(f"  all with {shared}")
    few = current_limits().paths // 2
    is_onnx = verdict.main.graph.memory.library == "ONNX"
    rewrite = "" if is_onnx else "put operations on whole tensors in place of the Python code above, or "
    advice = (
        f"For a proof, {rewrite}declare a range of a few dozen values, as in --dim '{verdict.pinned[0]}<={few}': then "
        "each is traced."
    )
    return ["", "tried with plain sizes:", *lines, textwrap.fill(advice, _WIDTH)]


def _gap_lines(verdict: Verdict) -> list[str]:
    """What is undecided. If the values of inputs are in the way, how to give them, and then only the first causes."""
    lines = [f"\nundecided for {gap}" for gap in verdict.undecided]
    if not any(gap.depends_on_values for gap in verdict.undecided):
        return lines
    graph = max((path.graph for path in verdict.paths), key=lambda graph: len(graph.nodes))
    names = read_as_numbers(graph.nodes, {given.name: given.value for given in graph.user_inputs})
    if not names:
        return lines
    advice = (
        f"The model reads the values of {', '.join(names)} as numbers, and a trace can only guess at them. "
        "In Python, give real ones with mt.spec(text, example=tensor), and plain sizes for what they describe."
    )
    rest = len(lines) - _MOST_GAPS_BEHIND_GUESSES
    more = [f"\nand {rest} more; --json lists them all"] if rest > 0 else []
    return ["", textwrap.fill(advice, _WIDTH), *lines[:_MOST_GAPS_BEHIND_GUESSES], *more]


def verdict_text(verdict: Verdict, independence: Mapping[str, Independence]) -> str:
    graph = verdict.main.graph
    lines = [signature(graph), *_output_lines(graph)]
    if verdict.outputs_where is not None:
        lines.append(_wrapped(f"where {verdict.outputs_where}"))
    lines += ["", headline(verdict)]
    lines += [f"\n{finding}" for finding in verdict.errors]
    lines += [f"\nwarning: {warning_text(warning)}" for warning in verdict.warnings]
    shown_errors = set()
    for constraint in verdict.requirements:
        if constraint.test is not False:
            # The height and the width fail alike, and one error tells how.
            cause = str(constraint.place), getattr(constraint.error, "operator", type(constraint.error))
            lines += ["", *_requirement_lines(constraint, not verdict.errors and cause not in shown_errors)]
            shown_errors.add(cause)
    lines += _gap_lines(verdict)
    if verdict.samples and not verdict.errors:
        lines += _sample_lines(verdict)
    if verdict.value_branches:
        lines += ["", "branches on values, followed on one side only:"]
        lines += [f"  {where}" for where in dict.fromkeys(each.place.with_source() for each in verdict.value_branches)]
    reported = [finding.place.position for finding in verdict.errors] + [
        gap.place.position for gap in verdict.undecided if gap.place
    ]
    for needed in verdict.value_requirements:
        if needed.place.position not in reported:
            wanted = f"give {needed.test}" if len(str(needed.test)) <= LONGEST_LINE else "fit this line"
            lines += ["", f"needs values that {wanted}", f"  {needed.place.with_source()}".rstrip()]
    if independence:
        lines += ["", *independence_lines(independence)]
    if assumptions := verdict.assumptions:
        lines += ["", *caveat_lines((), assumptions)]
    return "\n".join(lines)


def independence_lines(independence: Mapping[str, Independence]) -> list[str]:
    """A line for each finding, with all the sizes that it is about."""
    sizes: dict[tuple[str, str], list[str]] = {}
    for name, finding in independence.items():
        sizes.setdefault(_independence_phrases(finding), []).append(name)
    return [f"{before} {', '.join(names)}{after}" for (before, after), names in sizes.items()]


def _independence_phrases(found: Independence) -> tuple[str, str]:
    """The two parts of a finding's sentence: before the names of the sizes, and after them."""
    if found.mixing is not None:
        where = found.mixing.place.position
        cause = f": {found.mixing.sentence}" + (f", at {where}" if where else "")
        return "rows mix over" if found.verdict == "mixed" else "rows are not proved independent over", cause
    if found.verdict == "undecided":
        return "rows are not proved independent over", ": some sizes are not covered"
    after = ""
    if found.reduced_outputs:
        more = len(found.reduced_outputs) - _MAX_TENSORS
        after += f", and reduced in {', '.join(found.reduced_outputs[:_MAX_TENSORS])}"
        after += f" and {more} more" if more > 0 else ""
    if found.branches:
        after += f"; all of them decide the branch at {', '.join(place.position for place in found.branches)}"
    return "rows are independent over", after


def requirement_text(needed: Constraint) -> str:
    """A constraint in one line."""
    if needed.may_always_hold:
        return "needs a condition that held at all sizes tried, but is not proved; --json has the formula"
    return (
        f"needs sizes such as {needed.examples}; --json has the formula" if needed.examples else f"needs {needed.text}"
    )


def _requirement_lines(needed: Constraint, with_error: bool) -> list[str]:
    lines = [requirement_text(needed)]
    if needed.place is not None and (where := needed.place.with_source()):
        lines.append(f"  {where}")
    if needed.is_corner_case and needed.counterexample is not None:
        cause = "" if needed.error is None else ": " + str(needed.error).partition("\n")[0]
        return [*lines, textwrap.indent(f"fails at {show_sizes(needed.counterexample)}{cause}", "  ")]
    if needed.counterexample is not None:
        lines.append(f"  fails at {show_sizes(needed.counterexample)}")
        if needed.error is not None and with_error:
            error_lines = str(Finding(needed.error, needed.counterexample)).splitlines()
            lines += [f"    {line}" for line in error_lines if line not in lines]
    if needed.nearest:
        lines.append(f"  works at {' and at '.join(map(show_sizes, needed.nearest))}")
    return lines


def summary_text(verdict: Verdict, depth: int | None = None) -> str:
    """The module tree of the main path, and the sizes that take that path."""
    graph, where = verdict.main.graph, verdict.main_where
    rows = [("module", "output", "bytes", "trainable", "parameters", "FLOPs")]
    for module in summarize(graph, depth):
        name = module.module.rpartition(".")[2]
        label = f"{name} ({module.type})" if name and module.type else name or module.type
        nbytes = show_bytes(module.bytes) if isinstance(module.bytes, int) else str(module.bytes)
        trainable = "?" if module.trainable is None else f"{module.trainable:,}"
        counts = trainable, f"{module.parameters:,}", f"{module.flops:,}"
        rows.append(("  " * module.depth + label, module.output, nbytes, *counts))
    return "\n".join([*table(rows, ""), *([f"where {where}"] if where else [])])


def caveat_lines(warnings: Sequence[str], assumptions: Sequence[str]) -> list[str]:
    lines = [f"warning: {warning}" for warning in warnings]
    if assumptions:
        lines += ["assumptions:", *[_wrapped(sentence) for sentence in assumptions]]
    return lines


def _wrapped(sentence: str) -> str:
    """Indent and wrap a sentence. What follows a line break in it is to be copied, and stays on one line."""
    words, *verbatim = sentence.split("\n")
    filled = textwrap.fill(
        words, _WIDTH, initial_indent="  ", subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )
    return "\n    ".join([filled, *verbatim])


def peak_line(at: MemoryAtSizes) -> str:
    least, most = at.peak_range
    amount = f"{show_bytes(most)} ({most:,} bytes)"
    if least != most:
        amount = f"from {show_bytes(least)} to {amount}, as values decide"
    return f"peak at {show_sizes(at.sizes)}: {amount}" if at.sizes else f"peak: {amount}"


def first_line(answer: str, at: MemoryAtSizes) -> str:
    """An answer, with whether compiled code in it is sized as eager code."""
    return answer if at.left_eager is None else f"{answer}; {at.left_eager}"


def breakdown_text(at: MemoryAtSizes, expandable_segments: bool = False) -> str:
    """What the peak consists of, with its largest tensors and what else the card holds."""
    return "\n".join([*_kind_lines(at), *_detail_lines(at, expandable_segments)])


def brief_kind_lines(at: MemoryAtSizes) -> list[str]:
    """The peak by kind of memory and by device, in a line each. What is under a thousandth of it is left out."""

    def listed(amounts: Mapping[str, int]) -> list[str]:
        largest_first = sorted(amounts.items(), key=lambda entry: -entry[1])
        return [f"{name} {show_bytes(nbytes)}" for name, nbytes in largest_first if nbytes * 1000 > at.peak]

    lines = [f"at the peak: {', '.join(listed(at.by_kind)) or 'nothing'}", *_cache_lines(at)]
    devices = listed(at.by_device)
    return [*lines, f"peak of each device: {', '.join(devices)}"] if len(devices) > 1 else lines


def _cache_lines(at: MemoryAtSizes) -> list[str]:
    if (mean := at.mean_cache_bytes_per_token) and (added := at.cache_bytes_per_token) and at.by_kind[KV_CACHE]:
        windows = f" at this length; {show_bytes(added)} until a sliding window is full" if added > mean else ""
        return [f"kv cache for each token: {show_bytes(mean)} ({mean:,} bytes){windows}"]
    return []


def _kind_lines(at: MemoryAtSizes) -> list[str]:
    """The peak by kind of memory and by device."""
    lines = ["at the peak:"]
    lines += table([(kind, show_bytes(nbytes)) for kind, nbytes in at.by_kind.items() if nbytes])
    lines += _cache_lines(at)
    devices = [(device, show_bytes(nbytes)) for device, nbytes in at.by_device.items() if nbytes]
    if len(devices) > 1:
        lines.append("peak of each device:")
        lines += table(devices)
    return lines


def _detail_lines(at: MemoryAtSizes, expandable_segments: bool) -> list[str]:
    lines = ["largest tensors:"]
    lines += table([(show_bytes(tensor.nbytes), tensor.description, tensor.place) for tensor in at.largest_tensors(5)])
    if at.overheads:
        usage, total = at.allocator(expandable_segments), at.total(expandable_segments)
        workspaces, *beside = at.overheads
        cublas = f"{show_bytes(workspaces.nbytes)} of {workspaces.name}"
        rows = [
            ("allocated", show_bytes(usage.allocated), f"the peak in the allocator's blocks, with {cublas}"),
            ("reserved", show_bytes(usage.reserved), "the allocator's segments"),
            *[(overhead.name, show_bytes(overhead.nbytes), overhead.source) for overhead in beside],
            ("total", show_bytes(total), "reserved and the lines below it, as nvidia-smi would show"),
        ]
        lines += ["on the card:", *table(rows), textwrap.fill(MODELLED, _WIDTH, break_on_hyphens=False)]
    return lines


def largest_part(at: MemoryAtSizes) -> str:
    """Say which kind of memory takes the most at the peak, and where that is."""
    kind, nbytes = max(at.by_kind.items(), key=lambda entry: entry[1])
    where = f", at {at.place.position}," if at.place.file else ""
    return f"the largest part of the peak{where} is {show_bytes(nbytes)} of {kind}"


def held_by(remedy: Remedy) -> str:
    """Say how much of the peak a remedy's cause holds, and which line made the most of that."""
    made = f", most from {remedy.place.position}" if remedy.place.file else ""
    return f"{show_bytes(remedy.held)} of {CAUSES[remedy.cause][0]}{made}"
