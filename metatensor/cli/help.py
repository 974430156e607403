"""`--help` in sections, so that a command's own few options are not lost among those for training and serving."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import click


class _OptionInSection(click.Option):
    def __init__(self, *args: Any, section: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.section = section


def option_in(section: str) -> Callable[..., Any]:
    """Return `click.option` for the options that the help lists under this heading."""
    return partial(click.option, cls=_OptionInSection, section=section)


class SectionedCommand(click.Command):
    """A command whose help lists its own options first, and then each section."""

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for parameter in self.get_params(context):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(context)) is not None:
                sections.setdefault(getattr(parameter, "section", "Options"), []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)
