"""The operators that have rules, and where each can run."""

from __future__ import annotations

from dataclasses import dataclass

from ..core.registry import all_operators
from ..executors.discovery import installed_executors
from ..executors.interpreter import can_run


@dataclass(frozen=True)
class OperatorSupport:
    """An operator, what its results are, and the installed executors that can run it."""

    name: str
    returns: str
    executors: list[str]


def list_operators() -> list[OperatorSupport]:
    """List all operators by name, with the executors that run each. Those of installed plug-ins count too."""
    executors = installed_executors()
    return [
        OperatorSupport(op.name, op.returns.value, [name for name in executors if can_run(executors[name], op)])
        for op in all_operators()
    ]
