"""The memory page."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from html import escape
from itertools import cycle, starmap

from ..analysis.memory.budgets import show_bytes
from ..api.memory import Breakdown, Memory, formula_of, path_at
from ..api.notebook import bullets, table
from ..api.program import graph_of
from ..api.text import MODELLED, signature
from ..core.memory_annotations import ACTIVATIONS, BUFFERS, GRADIENTS, INPUTS, KV_CACHE, PARAMETERS, STATE, TEMPORARIES
from ..graph.graph import show_sizes
from ..runtime.errors import SizeError
from .pages import Chart, page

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
_MAX_POINTS, _MAX_MODULES = 800, 60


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
    chart.level(at.peak, "#1b1b1b", f"peak {show_bytes(at.peak)}")
    if capacity is not None and capacity < at.peak:
        chart.level(capacity, "#d55e00", f"capacity {show_bytes(capacity)}")
    colours = dict(zip(dict.fromkeys(name for name, _ in phases), cycle(_COLOURS_OF_PHASES)))
    for name, span in phases:
        chart.band(span.start, min(span.stop, count), colours[name], name)
    legend = f"<p>Phases, along the top: {''.join(starmap(_key, colours.items()))}</p>" if phases else ""
    return chart.svg("timeline", "Live bytes during each operator") + f"{legend}<p>At the peak: {''.join(keys)}</p>"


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
    chart.parts.append(f'<circle cx="{chart.x(sizes[name]):.1f}" cy="{chart.y(at.peak):.1f}" r="5" fill="#0072b2"/>')
    if budget is not None:
        chart.level(budget, "#d55e00", f"budget {show_bytes(budget)}")
    note = "" if at.measured_on is None else "<p>The dot is measured. The line and the formula are modelled.</p>"
    return f"<h2>Peak against {escape(name)}</h2>" + chart.svg("growth", f"Peak against {name}") + note


def _holders(at: Breakdown) -> list[str]:
    modules = sorted(at.by_module.items(), key=lambda each: -each[1])[:_MAX_MODULES]
    return [
        "<h2>Modules at the peak</h2>"
        + table(
            ("module", "bytes", "share"), [(path, show_bytes(n), f"{n / max(at.peak, 1):.1%}") for path, n in modules]
        ),
        "<h2>Largest tensors</h2>"
        + table(
            ("tensor", "bytes", "made at"),
            [(tensor.description, show_bytes(tensor.nbytes), tensor.place) for tensor in at.largest_tensors()],
        ),
    ]


def memory_page(memory: Memory, at: Breakdown, varied: str | None = None, budget: int | None = None) -> str:
    """The timeline at the sizes of `at`, the peak against the size `varied`, and what holds the memory."""
    names = memory.program.size_names
    varied = varied or ("batch" if "batch" in names else next(iter(names), None))
    title = f"{memory.program.name}: {show_bytes(at.peak)} on {at.device}"
    call = signature(graph_of(memory.program))
    body = [
        f"<h1>{escape(title)}</h1><p><code>{escape(call)}</code> {escape(show_sizes(at.sizes))}</p>",
        bullets([*at.warnings, *at.assumptions]),
        f"<h2>Timeline</h2>{_timeline(at)}",
        _growth(memory, at, varied, budget) if varied else "",
        *_holders(at),
        f"<h2>Formula</h2><p><code>{escape(formula_of(path_at(memory, at.sizes), {}))}</code></p>",
        f"<p>{escape(MODELLED)}</p>" if at.overheads else "",
    ]
    return page(title, body)


def run_figures(
    at: Breakdown, phases: Sequence[Sequence[str]], spans: Sequence[tuple[str, range]], capacity: int | None
) -> tuple[str, str]:
    """What a dry run's page shows before its report, and after it. The first row of `phases` is the header."""
    timeline = f"<h2>Timeline</h2>{_timeline(at, spans, capacity)}"
    return f"{timeline}\n<h2>Phases</h2>{table(phases[0], phases[1:])}", "\n".join(_holders(at))


def run_page(name: str, report: str, before: str, after: str) -> str:
    """The page of a dry run: its answer, and the rest of its report between the two parts of `run_figures`."""
    answer, _, rest = report.partition("\n")
    heading = f"<h1>{escape(name)}</h1><p><strong>{escape(answer)}</strong></p>"
    body = [heading, before, f"<h2>Report</h2><pre>{escape(rest)}</pre>", after]
    return page(f"{name}: {answer}", body)
