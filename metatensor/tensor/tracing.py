"""Tracing functions that are written for MetaTensors."""

from __future__ import annotations

from ..program.tracing import Tracing
from .frontend import FRONTEND


class MetaTracing(Tracing):
    frontend = FRONTEND
