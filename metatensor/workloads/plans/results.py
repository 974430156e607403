"""What a plan consists of, and how it prints."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...analysis.memory.budgets import show_bytes
from ...api.text import caveat_lines, show_seconds, table


@dataclass(frozen=True)
class Option:
    """One way to run the step. Bytes are those of the fullest card, as `nvidia-smi` would show them."""

    # How it differs from what was asked, in a few words each.
    changes: list[str]
    # Those among the changes that alter what is learned or computed.
    alters: list[str]
    # The words that reproduce it after `metatensor memory TARGET`.
    flags: list[str]
    gpu: str
    cards: int
    total: int
    capacity: int
    # The modelled time for the whole batch. None if the card states no rates.
    seconds: float | None
    # The bytes in the host's memory, where offloading puts some there.
    host: int = 0

    @property
    def headroom(self) -> int:
        """The bytes of the card that are left; negative if it does not fit."""
        return self.capacity - self.total

    @property
    def fits(self) -> bool:
        """Whether there is any headroom."""
        return self.headroom >= 0


@dataclass(frozen=True)
class Plan:
    """The `options` that fit, fastest first, with those that alter the result after the others.

    `asked` is the step as it was given. If nothing fits on the cards that were given, `least` takes the least memory.
    """

    options: list[Option]
    asked: Option
    least: Option | None
    # Whether the user named no card, so that the options are cards.
    compares_cards: bool
    assumptions: list[str]
    # What holds the peak of `least`, in a sentence for each part.
    holders: list[str] = field(default_factory=list)

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Plan:
        """The inverse of `dataclasses.asdict`."""
        asked, least = fields["asked"], fields["least"]
        options = [Option(**option) for option in fields["options"]]
        return replace(cls(**fields), options=options, asked=Option(**asked), least=least and Option(**least))

    @property
    def fits(self) -> bool:
        """Whether some option needs no more cards than were given."""
        return any(option.cards <= self.asked.cards for option in self.options)

    def __repr__(self) -> str:
        lines, count = self.answer(), 0
        for title, options in self.groups().items():
            lines += ["", f"{title}:", *_rows(options, count + 1)]
            count += len(options)
        if self.options:
            numbered = [option for options in self.groups().values() for option in options]
            lines += ["", "flags, after `metatensor memory TARGET`:"]
            lines += [f"  {number:>2}  {shlex.join(option.flags)}" for number, option in enumerate(numbered, 1)]
        return "\n".join([*lines, "", *caveat_lines((), self.assumptions)])

    def answer(self) -> list[str]:
        """The first lines of the text: whether the step fits as it is, and the least that would."""
        asked = self.asked
        where = f"{_cards(asked)} ({show_bytes(asked.capacity)}{' each' if asked.cards > 1 else ''})"
        if self.compares_cards and asked.fits:
            return [f"the step fits as it is on {len({option.gpu for option in self.options})} of the known cards"]
        if self.compares_cards:
            lines = [f"the step fits as it is on no known card: it needs {show_bytes(asked.total)} on {where}"]
        elif asked.fits:
            lines = [f"the step fits as it is on {where}: it takes {show_bytes(asked.total)}"]
        else:
            lines = [f"the step does not fit as it is on {where}: it needs {show_bytes(asked.total)}"]
        if self.least is not None:
            changes = ", ".join(self.least.changes) or "no change"
            lines.append(f"nothing fits there; the least is {show_bytes(self.least.total)}, with {changes}")
            lines += [f"  {sentence}" for sentence in self.holders]
            if self.options:
                lines.append(f"the fewest cards that do: {min(option.cards for option in self.options)}")
        return lines

    def groups(self) -> dict[str, list[Option]]:
        """The options under the headings of the text."""
        same = [option for option in self.options if not option.alters]
        groups = {
            "with the same result, fastest first": [option for option in same if option.cards <= self.asked.cards],
            "with the same result on more cards": [option for option in same if option.cards > self.asked.cards],
            "these change the result, where marked with *": [option for option in self.options if option.alters],
        }
        return {title: options for title, options in groups.items() if options}


def _cards(option: Option) -> str:
    return option.gpu if option.cards == 1 else f"{option.cards} x {option.gpu}"


def cells_of(option: Option) -> tuple[str, str, str, str, str]:
    """An option's cards, time, total, headroom and changes."""
    changes = [f"{change}*" if change in option.alters else change for change in option.changes]
    if option.host:
        changes.append(f"{show_bytes(option.host)} on the host")
    seconds = "unknown" if option.seconds is None else show_seconds(option.seconds)
    amounts = show_bytes(option.total), show_bytes(option.headroom)
    return _cards(option), seconds, *amounts, ", ".join(changes) or "as it is"


HEADER = ("", "cards", "step", "total", "headroom", "changes")


def _rows(options: Sequence[Option], first: int) -> list[str]:
    return table([HEADER, *[(f"{number:>2}", *cells_of(option)) for number, option in enumerate(options, first)]])
