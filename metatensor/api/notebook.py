"""How results show in a notebook: as HTML tables."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from html import escape

from ..analysis.check.verdict import Verdict
from ..analysis.memory.breakdown import MemoryAtSizes
from ..analysis.memory.budgets import show_bytes
from ..analysis.rows.independence import Independence
from ..graph.graph import Graph
from .text import headline, independence_lines


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Render an HTML table. Every cell is escaped, since names and errors are the user's text."""

    def row(cells: Sequence[object], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{row(header, 'th')}{''.join(row(cells, 'td') for cells in rows)}</table>"


def bullets(sentences: Sequence[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(sentence)}</li>' for sentence in sentences)}</ul>" if sentences else ""


def graph_table(graph: Graph) -> str:
    rows = [("input", given.name, given.value) for given in graph.user_inputs]
    rows += [("output", name, value) for name, value in graph.output_values.items()]
    return table(("", "name", "tensor"), rows)


def verdict_tables(verdict: Verdict, independence: Mapping[str, Independence]) -> str:
    rows: list[Sequence[object]] = [("fault", str(fault).partition("\n")[0], fault.place) for fault in verdict.errors]
    rows += [("warning", f"{warning.summary} {warning.detail}", warning.place) for warning in verdict.warnings]
    rows += [("needs", need.text, need.place or "") for need in verdict.requirements if need.test is not False]
    rows += [("undecided", f"{gap.sizes}: {gap.reason}", gap.place or "") for gap in verdict.undecided]
    findings = table(("", "finding", "where"), rows) if rows else ""
    findings += bullets([*independence_lines(independence), *verdict.assumptions])
    where = f"<p>where {escape(verdict.outputs_where)}</p>" if verdict.outputs_where else ""
    return f"<p><b>{escape(headline(verdict))}</b></p>{graph_table(verdict.main.graph)}{where}{findings}"


def breakdown_table(at: MemoryAtSizes, caveats: Sequence[str]) -> str:
    kinds = [(kind, show_bytes(nbytes)) for kind, nbytes in at.by_kind.items() if nbytes]
    return table(("kind", "at the peak"), [*kinds, ("total", show_bytes(at.peak))]) + bullets(caveats)
