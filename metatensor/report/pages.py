"""What all pages share. Each is one HTML file that needs no scripts or other files."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from html import escape

from ..analysis.memory.budgets import show_bytes

_WIDTH, _HEIGHT, _LEFT, _TOP, _RIGHT, _BOTTOM = 880, 340, 124, 18, 44, 62
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 900px; margin: 1.5em auto;
  padding: 0 1em; color: #1b1b1b; background: #fff }
h1 { font-size: 1.5em; margin-bottom: .2em } h2 { font-size: 1.1em; margin: 1.4em 0 .4em }
code, td { overflow-wrap: anywhere } svg { width: 100%; height: auto } svg text { font-size: 13px; fill: #444 }
pre { white-space: pre-wrap; overflow-wrap: anywhere; font-size: 13px }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: .2em .6em; border-bottom: 1px solid #ddd; min-width: 3.4em }
td:nth-child(2) { white-space: nowrap } .key { white-space: nowrap; margin-right: 1em; display: inline-block }
.key i { display: inline-block; width: .8em; height: .8em; margin-right: .3em }
pre.answer { font: inherit; margin: .4em 0 } h1 { overflow-wrap: anywhere }
@media (max-width: 600px) { svg text { font-size: 25px } h1 { font-size: 1.25em } td, th { padding: .2em .3em } }
"""


class Chart:
    """An SVG plot of bytes against a count, or against a quantity that `show` writes. Both begin at 0."""

    def __init__(self, right: float, top: float, x_label: str, show: Callable[[float], str] | None = None) -> None:
        self._right, self._top, self.parts = right or 1, max(top, 1) * 1.15, list[str]()
        for level in range(0, int(self._top) + 1, 1 << max(int(self._top).bit_length() - 3, 0)):
            self.level(level, "#e4e4e4")
            self.parts.append(
                f'<text x="{_LEFT - 6}" y="{self.y(level) + 4:.1f}" text-anchor="end">{_round_bytes(level)}</text>'
            )
        quarters = [self._right * share / 4 for share in range(5)]
        ticks = {tick: show(tick) for tick in quarters} if show else {round(n): f"{round(n):,}" for n in quarters}
        for tick, text in ticks.items():
            self.parts.append(
                f'<text x="{self.x(tick):.1f}" y="{_HEIGHT - _BOTTOM + 24}" text-anchor="middle">{text}</text>'
            )
        self.parts.append(
            f'<text x="{(_WIDTH + _LEFT) / 2}" y="{_HEIGHT - 6}" text-anchor="middle">{escape(x_label)}</text>'
        )

    def x(self, value: float) -> float:
        return _LEFT + (_WIDTH - _LEFT - _RIGHT) * value / self._right

    def y(self, value: float) -> float:
        return _HEIGHT - _BOTTOM - (_HEIGHT - _BOTTOM - _TOP) * value / self._top

    def points(self, pairs: Iterable[tuple[float, float]]) -> str:
        return " ".join(f"{self.x(x):.1f},{self.y(y):.1f}" for x, y in pairs)

    def level(self, value: float, colour: str, label: str = "", is_below: bool = False) -> None:
        style = f'class="{label.partition(" ")[0]}" stroke-dasharray="6 4"' if label else ""
        self.parts.append(
            f'<polyline {style} points="{self.points([(0, value), (self._right, value)])}" stroke="{colour}"/>'
        )
        if label:
            self.parts.append(
                f'<text x="{_LEFT + 6}" y="{self.y(value) + (22 if is_below else -6):.1f}">{label}</text>'
            )

    def dot(self, x: float, y: float, colour: str) -> None:
        self.parts.append(f'<circle cx="{self.x(x):.1f}" cy="{self.y(y):.1f}" r="6" fill="{colour}"/>')

    def band(self, start: float, end: float, colour: str, label: str) -> None:
        """Mark a stretch of the horizontal axis, above the plot."""
        box = f'x="{self.x(start):.1f}" y="0" width="{max(self.x(end) - self.x(start), 0):.1f}" height="{_TOP - 4}"'
        self.parts.append(f'<rect class="band" {box} fill="{colour}"><title>{escape(label)}</title></rect>')

    def svg(self, name: str, title: str) -> str:
        return (
            f'<svg id="{name}" role="img" aria-label="{escape(title)}" viewBox="0 0 '
            f'{_WIDTH} {_HEIGHT}">{"".join(self.parts)}</svg>'
        )


def _round_bytes(nbytes: int) -> str:
    return show_bytes(nbytes).replace(".00 ", " ")


def page(title: str, body: Sequence[str]) -> str:
    """Render a whole HTML page. `title` is text, and the parts of `body` are HTML."""
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style>"
    )
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>{"".join(body)}</body></html>\n'
