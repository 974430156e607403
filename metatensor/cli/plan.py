"""The command `plan`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

from ..graph.io.outputs import HTML_PAGE, replacing
from .help import SectionedCommand
from .options import (
    expandable_segments_option,
    named_numbers,
    no_cache_option,
    request_options,
    set_option,
    target_argument,
)
from .outcomes import FAULT, FINE, Outcome, prints_outcome, progress_line, writes

# Each holds PyTorch and some traces, which is most of a gigabyte for a large model.
_MOST_PROCESSES = 3


@click.command(cls=SectionedCommand)
@prints_outcome
@target_argument()
@request_options
@set_option
@expandable_segments_option
@click.option("--html", "page", type=click.Path(dir_okay=False), help="Write a page with memory against time.")
@no_cache_option
@writes("page", HTML_PAGE)
def plan(
    target: str, inputs: Sequence[str], settings: Sequence[str], page: str | None, no_cache: bool, **options: Any
) -> Outcome:
    """List the ways to make a step fit a card, fastest first.

    Without --gpu, list the cards on which it fits.
    """
    from .. import workloads
    from ..report import plans
    from ..workloads.plans.workers import usable_cores

    options |= {"cache": not no_cache, "processes": min(usable_cores(), _MOST_PROCESSES)}
    with progress_line() as say:
        sizes = named_numbers(settings, "--set")
        found = workloads.plan(target, *inputs, sizes=sizes, progress=say, **options)
    if page is not None:
        with replacing(page, HTML_PAGE) as file:
            file.write(plans.plan_page(found, target).encode())
    return Outcome(lambda: repr(found), lambda: plans.plan_data(found), FINE if found.fits else FAULT, written=page)
