"""The memory page."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from html import escape
from itertools import cycle, groupby, starmap

from ..analysis.memory.budgets import show_bytes
from ..analysis.memory.cost import LAYER_INDEX
from ..api.breakdown import Breakdown
from ..api.memory import Memory, formula_of, path_at
from ..api.notebook import bullets, table
from ..api.program import graph_of
from ..api.text import MODELLED, signature
from ..core.memory_annotations import ACTIVATIONS, BUFFERS, GRADIENTS, INPUTS, KV_CACHE, PARAMETERS, STATE, TEMPORARIES
from ..graph.graph import show_sizes
from ..runtime.errors import SizeError
from .pages import Chart, page
from .text import View, cost_lines, peak_lines

# Okabe and Ito's colours, which stay apart for colour-blind readers. Listed from the bottom of the stack.
_COLOURS = {
    PARAMETERS: "#0072b2",
    BUFFERS: "#999999",
    STATE: "#56b4e9",
    INPUTS: "#f0e442",
    GRADIENTS: "#009e73",
    KV_CACHE: "#d55e00",
    ACTIVATIONS: "#e69f00",
    TEMPORARIES: "#cc79a7",
}
_COLOURS_OF_PHASES = ("#bbbbbb", "#332288", "#882255", "#44aa99", "#999933", "#1b1b1b")
_MAX_POINTS, _MAX_MODULES = 800, 20


def _timeline(at: Breakdown, phases: Sequence[tuple[str, range]] = (), capacity: int | None = None) -> str:
    count = len(at.timeline)
    width = -(-count // _MAX_POINTS)
    # The fullest step of each stretch stands for it, so the peak is never lost.
    steps = [
        max(range(start, min(start + width, count)), key=at.timeline.__getitem__) for start in range(0, count, width)
    ]
    chart, floor, keys = Chart(count, at.peak, "operator"), [0] * len(steps), []

    def outline(levels: Sequence[int]) -> list[tuple[float, float]]:
        return [
            (min((position + end) * width, count), level) for position, level in enumerate(levels) for end in (0, 1)
        ]

    for kind, colour in _COLOURS.items():
        if any(series := at.timeline_by_kind[kind]):
            ceiling = [level + series[step] for level, step in zip(floor, steps)]
            shape = chart.points(outline(ceiling) + outline(floor)[::-1])
            chart.parts.append(f'<polygon points="{shape}" fill="{colour}"><title>{kind}</title></polygon>')
            keys.append(_key(f"{kind} {show_bytes(at.by_kind[kind])}", colour))
            floor = ceiling
    chart.level(at.peak, "#1b1b1b", f"peak of live tensors {show_bytes(at.peak)}")
    chart.dot(at.step + 0.5, at.peak, "#1b1b1b")
    if capacity is not None and 0 < capacity < at.peak:
        chart.level(capacity, "#d55e00", f"capacity {show_bytes(capacity)}", is_below=True)
    colours = dict(zip(dict.fromkeys(name for name, _ in phases), cycle(_COLOURS_OF_PHASES)))
    for name, span in phases:
        chart.band(span.start, min(span.stop, count), colours[name], name)
    legend = f"<p>Phases, along the top: {''.join(starmap(_key, colours.items()))}</p>" if phases else ""
    svg = chart.svg("timeline", "Live bytes during each operator")
    return f"{svg}{legend}{_peak_place(at, phases)}<p>At the peak: {''.join(keys)}</p>"


def _peak_place(at: Breakdown, phases: Sequence[tuple[str, range]]) -> str:
    """The peak's phase and line. A backward pass may have no line, and then that of the largest tensor is given."""
    during = next((f", in {escape(name)}" for name, span in phases if at.step in span), "")
    places = [("", at.place), *[(", with a large tensor made", tensor.place) for tensor in at.largest_tensors()]]
    lines = [f"{words} <code>{escape(place.with_source())}</code>" for words, place in places if place.file]
    return f"<p>The dot marks the peak{during}{''.join(lines[:1])}</p>"


def _key(text: str, colour: str) -> str:
    return f'<span class="key"><i style="background:{colour}"></i>{escape(text)}</span>'


def _growth(memory: Memory, at: Breakdown, name: str, budget: int | None) -> str:
    sizes = {size_name: at.sizes[size_name] for size_name in memory.program.size_names}
    end, curve = max(2 * sizes[name], 8), []
    multiple = graph_of(memory.program).symbols[name].multiple
    # Inductor takes seconds for each point.
    shares = (4, 16) if at.is_compiled else range(17)
    for size in sorted({sizes[name], *[max(end * share // 16 // multiple, 1) * multiple for share in shares]}):
        with suppress(SizeError):
            curve.append((size, memory.at(**sizes | {name: size}).peak))
    chart = Chart(end, max(budget or 0, at.peak, *[peak for _, peak in curve]), name)
    chart.parts.append(f'<polyline points="{chart.points(curve)}" fill="none" stroke="#0072b2" stroke-width="2.5"/>')
    chart.dot(sizes[name], at.peak, "#0072b2")
    if budget is not None and budget > 0:
        chart.level(budget, "#d55e00", f"budget for live tensors {show_bytes(budget)}")
    note = "" if at.measured_on is None else "<p>The dot is measured. The line and the formula are modelled.</p>"
    return f"<h2>Peak against {escape(name)}</h2>" + chart.svg("growth", f"Peak against {name}") + note


def _module_rows(at: Breakdown) -> list[tuple[str, str, str]]:
    """The modules that hold the most, with repeated layers as one."""
    alike: dict[str, list[int]] = {}
    parents = {path.rpartition(".")[0] for path in at.by_module}
    for path, nbytes in at.by_module.items():
        # The numbered leaves of a `Sequential` are different layers.
        folded = LAYER_INDEX.sub("*", f"{path}." if path in parents else path).removesuffix(".")
        alike.setdefault(folded, []).append(nbytes)
    # A list of layers holds what its layers do.
    alike = {path: parts for path, parts in alike.items() if sum(alike.get(f"{path}.*", ())) != sum(parts)}
    largest = sorted(alike.items(), key=lambda entry: -sum(entry[1]))[:_MAX_MODULES]
    return [
        (
            f"{path} ({len(parts)})" if len(parts) > 1 else path,
            show_bytes(sum(parts)),
            f"{sum(parts) / (at.peak or 1):.1%}",
        )
        for path, parts in largest
    ]


def _holders(at: Breakdown) -> list[str]:
    return [
        "<h2>Modules at the peak</h2>" + table(("module", "bytes", "share"), _module_rows(at)),
        "<h2>Largest tensors</h2>"
        + table(
            ("tensor", "bytes", "made at"),
            [(tensor.description, show_bytes(tensor.nbytes), tensor.place) for tensor in at.largest_tensors()],
        ),
    ]


def memory_page(
    memory: Memory, at: Breakdown, varied: str | None = None, budget: int | None = None, answer: Sequence[str] = ()
) -> str:
    """The lines of the `answer`, the timeline at the sizes of `at`, the peak against `varied`, and what holds it.

    `budget` is the room for live tensors.
    """
    names, graph = memory.program.size_names, graph_of(memory.program)
    varied = varied or ("batch" if "batch" in names else next(iter(names), None))
    verdict, *rest = answer or peak_lines(memory, at, View())
    title = f"{memory.program.name}: {verdict}"
    body = [
        f"<h1>{escape(verdict)}</h1>{_figures(at, rest)}",
        f"<p><code>{escape(signature(graph))}</code> {escape(show_sizes(at.sizes))}</p>",
        bullets(at.warnings),
        f"<h2>Timeline</h2>{_timeline(at, _passes(at), budget)}",
        _growth(memory, at, varied, budget) if varied else "",
        *_holders(at),
        f"<h2>Formula</h2><p><code>{escape(formula_of(path_at(memory, at.sizes), {}))}</code></p>",
        f"<h2>Assumptions</h2>{bullets(at.assumptions)}" if at.assumptions else "",
        f"<p>{escape(MODELLED)}</p>" if at.overheads else "",
    ]
    return page(title, body)


def _figures(at: Breakdown, lines: Sequence[str]) -> str:
    """The step's time, and the rest of the answer as the terminal shows it."""
    shown = "\n".join([*cost_lines(at), *lines])
    return f'<pre class="answer">{escape(shown)}</pre>'


def _passes(at: Breakdown) -> list[tuple[str, range]]:
    """The stretches of a step that has a backward pass: forward, backward, and what runs outside the model."""
    names, name = [], "forward"
    for node in at._graph.nodes:
        if node.context.in_backward:
            name = "backward"
        elif node.scope is not None:
            name = "forward"
        elif name == "backward":
            name = "optimizer"
        names.append(name)
    spans, start = [], 0
    for name, members in groupby(names):
        spans.append((name, range(start, start := start + len(list(members)))))
    return spans if len(spans) > 1 else []


def run_figures(
    at: Breakdown, phases: Sequence[Sequence[str]], spans: Sequence[tuple[str, range]], capacity: int | None
) -> tuple[str, str]:
    """What a dry run's page shows before its report, and after it. The first row of `phases` is the header."""
    timeline = f"<h2>Timeline</h2>{_timeline(at, spans, capacity)}"
    return f"{timeline}\n<h2>Phases</h2>{table(phases[0], phases[1:])}", "\n".join(_holders(at))


def run_page(answer: str, name: str, report: str, times: str, before: str, after: str) -> str:
    """The page of a dry run: its answer, and its report between the two parts of `run_figures`."""
    heading = f'<h1>{escape(answer)}</h1><pre class="answer">{escape(times)}</pre><p><code>{escape(name)}</code></p>'
    body = [heading, before, f"<h2>Report</h2><pre>{escape(report)}</pre>", after]
    return page(f"{name}: {answer}", body)
