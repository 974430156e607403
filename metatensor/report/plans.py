"""A plan as JSON data and as a page."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import asdict
from html import escape

from ..analysis.memory.budgets import show_bytes
from ..api.notebook import bullets, table
from ..api.text import show_seconds
from ..workloads.plans.results import HEADER, Option, Plan, cells_of
from .data import Data
from .pages import Chart, page

_SAME, _ALTERED = "#0072b2", "#e69f00"
# A point's number moves to the right until it is this many pixels from every point and other number.
_LABEL_ROOM = 14


def plan_data(plan: Plan) -> Data:
    return {
        "fits": plan.fits,
        "asked": _option_data(plan.asked),
        "options": list(map(_option_data, plan.options)),
        "least": plan.least and _option_data(plan.least),
        "holders": plan.holders,
        "assumptions": plan.assumptions,
    }


def _option_data(option: Option) -> Data:
    return asdict(option) | {"headroom": option.headroom, "fits": option.fits}


def plan_page(plan: Plan, target: str) -> str:
    """The options as points of memory against time, and as tables."""
    first, *more = plan.answer()
    numbered = [option for options in plan.groups().values() for option in options]
    body = [f"<h1>Plan for {escape(target)}</h1>", *[f"<p>{escape(sentence)}</p>" for sentence in (first, *more)]]
    body.append(_picture(numbered, None if plan.compares_cards else plan.asked.capacity))
    for title, options in plan.groups().items():
        rows = [(numbered.index(option) + 1, *cells_of(option)) for option in options]
        body.append(f"<h2>{escape(title.capitalize())}</h2>{table(HEADER, rows)}")
    flags = "".join(f"<li><code>{escape(shlex.join(option.flags))}</code></li>" for option in numbered)
    if flags:
        body.append(f"<h2>Flags, after <code>metatensor memory {escape(target)}</code></h2><ol>{flags}</ol>")
    return page(f"Plan for {target}", [*body, "<h2>Assumptions</h2>", bullets(plan.assumptions)])


def _picture(options: Sequence[Option], capacity: int | None) -> str:
    timed = [(number, option, option.seconds) for number, option in enumerate(options, 1) if option.seconds]
    if not timed:
        return ""
    top = max(capacity or 0, *[option.total for option in options])
    chart = Chart(1.08 * max(seconds for *_, seconds in timed), top, "time of a step", show_seconds)
    if capacity is not None:
        chart.level(capacity, "#d55e00", f"card {show_bytes(capacity)}")
    points = [(chart.x(seconds), chart.y(option.total)) for _, option, seconds in timed]
    taken = list(points)
    for (number, option, _), (x, y) in zip(timed, points):
        label_x = x + _LABEL_ROOM
        while any(abs(label_x - other_x) < _LABEL_ROOM > abs(y - other_y) for other_x, other_y in taken):
            label_x += _LABEL_ROOM / 2
        taken.append((label_x, y))
        colour, tip = _ALTERED if option.alters else _SAME, escape("; ".join(cells_of(option)))
        chart.parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="5" fill="{colour}"><title>{tip}</title></circle>')
        chart.parts.append(f'<text x="{label_x:.1f}" y="{y + 4:.1f}" text-anchor="middle">{number}</text>')
    keys = [
        f'<span class="key"><i style="background:{colour}"></i>{name}</span>'
        for name, colour in (("the same result", _SAME), ("changes the result", _ALTERED))
    ]
    return chart.svg("plan", "Memory against the time of a step") + f"<p>{''.join(keys)}</p>"
