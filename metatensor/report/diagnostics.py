"""Findings as lines that editors and GitHub's pull requests show at their place in the source."""

from __future__ import annotations

import ast
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from ..runtime.locations import SourceLocation, is_own_file, location_of_error
from ..workloads.model import TargetError
from ..workloads.references import read_reference

if TYPE_CHECKING:
    from ..api.check import Report

Severity = Literal["error", "warning", "note"]
_GITHUB_LEVELS = {"error": "error", "warning": "warning", "note": "notice"}
# What would end a workflow command, or one of its properties.
_IN_MESSAGES = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTIES = _IN_MESSAGES | str.maketrans({":": "%3A", ",": "%2C"})


class Diagnostic(NamedTuple):
    """A finding in one sentence, with more lines of `detail` for where there is room."""

    severity: Severity
    summary: str
    place: SourceLocation | None = None
    detail: str = ""


def diagnostic_of(severity: Severity, text: str, place: SourceLocation | None = None) -> Diagnostic:
    """Take the first line of a text as the summary, and the rest of its first paragraph as the detail."""
    summary, _, detail = text.partition("\n\n")[0].partition("\n")
    return Diagnostic(severity, summary.removeprefix("error: "), place, detail)


def check_diagnostics(report: Report, strict: bool) -> list[Diagnostic]:
    """The faults, warnings, constraints and gaps of a report. Without a fault, the verdict comes last."""
    from ..api.text import headline, requirement_text

    found = []
    for finding in report.errors:
        fault = diagnostic_of("error", str(finding), finding.place)
        found.append(fault._replace(summary="; ".join(filter(None, [fault.summary, finding.remark]))))
    for summary, place, detail in report._found.warnings:
        found.append(Diagnostic("error" if strict else "warning", summary, place, detail))
    for constraint in report.requirements:
        if constraint.test is not False:
            found.append(Diagnostic("note", requirement_text(constraint), constraint.place))
    found += [diagnostic_of("warning", f"undecided for {gap}", gap.place) for gap in report.undecided]
    return found if report.errors else [*found, Diagnostic("note", headline(report._found))]


def place_of_error(error: BaseException) -> SourceLocation:
    """The line that an error came from. That of a target that cannot be imported is its cause's."""
    cause = error.__cause__ if isinstance(error, TargetError) and error.__cause__ else error
    if isinstance(cause, SyntaxError):
        return SourceLocation(cause.filename, cause.lineno)
    return location_of_error(cause)


def definition_of(target: str) -> SourceLocation | None:
    """Where a target such as `net.py:Net(64)` is defined. None if it names no Python file."""
    with suppress(TargetError, OSError, SyntaxError, ValueError):
        reference = read_reference(target)
        body, name = ast.parse(Path(reference.source).read_bytes()).body, reference.name.partition(".")[0]
        lines = [statement.lineno for statement in body if getattr(statement, "name", None) == name]
        return SourceLocation(os.path.abspath(reference.source), lines[-1] if lines else 1)
    return None


def in_users_code(diagnostics: Sequence[Diagnostic], home: SourceLocation | None) -> list[Diagnostic]:
    """Move the diagnostics that lie in a library, or nowhere, to `home`. A pull request shows only its own files."""
    moved = []
    for diagnostic in diagnostics:
        place = diagnostic.place or SourceLocation()
        if not (is_own_file(place.file) and os.path.isfile(place.file or "")):
            where = f" ({place.with_preposition()})" if place.scope else ""
            diagnostic = diagnostic._replace(summary=diagnostic.summary + where, place=home)
        moved.append(diagnostic)
    return moved


def editor_line(diagnostic: Diagnostic, target: str) -> str:
    """Format `net.py:31: error: ...`, as compilers do."""
    place = diagnostic.place
    where = target if place is None or place.file is None else f"{os.path.relpath(place.file)}:{place.line}"
    return " ".join(f"{where}: {diagnostic.severity}: {diagnostic.summary}".splitlines())


def github_line(diagnostic: Diagnostic, target: str) -> str:
    """Format a workflow command of GitHub Actions, whose paths start at the repository's root."""
    properties, place = {}, diagnostic.place
    if place is not None and place.file is not None:
        properties = {"file": os.path.relpath(place.file, os.environ.get("GITHUB_WORKSPACE")), "line": str(place.line)}
    listed = [f"{key}={value.translate(_IN_PROPERTIES)}" for key, value in (properties | {"title": target}).items()]
    message = f"{diagnostic.summary}\n{diagnostic.detail}".rstrip()
    return f"::{_GITHUB_LEVELS[diagnostic.severity]} {','.join(listed)}::{message.translate(_IN_MESSAGES)}"
