"""The options that have `memory` measure its calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from ..symbolic import SpecError

if TYPE_CHECKING:
    from ..api.memory import Breakdown

measure_option = click.option(
    "--measure/--no-measure",
    default=None,
    help="Run each distinct call on this machine, for its real scratch and time; or none. "
    "By default, those run whose scratch could move a CPU peak by more than 2%.",
)
cap_option = click.option(
    "--measure-cap", metavar="BYTES", help="Do not run a call whose tensors take more than this; 2GiB by default."
)


def measuring(
    measure: bool | None, cap: str | None, say: Callable[[str], None]
) -> Callable[[Breakdown], Breakdown] | None:
    """The function that measures a breakdown, unless that is declined. A cap that cannot be read raises at once."""
    from ..analysis.memory.budgets import parse_budget
    from ..analysis.memory.measured import DEFAULT_CAP
    from ..api.memory import measured_where_in_doubt

    if measure is False:
        if cap is not None:
            raise SpecError("--measure-cap does not go with --no-measure")
        return None
    try:
        nbytes = parse_budget(DEFAULT_CAP if cap is None else cap)
    except SpecError as error:
        raise SpecError(f"--measure-cap: {error}") from None

    def progress(done: int, total: int) -> None:
        say(f"measuring call {done + 1} of {total}")

    if measure:
        return lambda at: at.measured(nbytes, progress)
    return lambda at: measured_where_in_doubt(at, nbytes, progress)
