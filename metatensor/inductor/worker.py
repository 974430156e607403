"""The process in which Inductor runs. It answers each line of its input with one line, until the input ends."""

from __future__ import annotations

import json
import sys
import traceback

from ..runtime.children import open_answers
from .messages import Region

# Inductor walks graphs by recursion.
_DEEPEST_RECURSION = 10_000


def serve() -> None:
    answers = open_answers()
    sys.setrecursionlimit(_DEEPEST_RECURSION)
    is_installed = False
    for line in sys.stdin:
        try:
            # Here, so that a release which lacks a name is an answer too.
            from . import scheduling

            if not is_installed:
                scheduling.install()
                is_installed = True
            answer = json.dumps({"schedule": scheduling.schedule_of(Region(*json.loads(line)))})
        except Exception as error:
            summary = f"{type(error).__name__}: {error}".splitlines()[0]
            answer = json.dumps({"error": summary, "traceback": traceback.format_exc()})
        answers.write(f"{answer}\n".encode())
        answers.flush()
