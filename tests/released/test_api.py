"""Whatever a release had is still there, and takes the calls that it took."""

import json
import sys
from pathlib import Path

import pytest

from tests.released import surface

RELEASED = json.loads((Path(__file__).parent / "surface.json").read_text())
POSITIONAL = "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"
# Those of `serve_step`, which stood for vLLM's and were wrong for it. They depend on the card.
CORRECTED_DEFAULTS = {("chunk", "2048"), ("card_share", "0.9"), ("sampled", "256")}


def breaks(released, current):
    """The ways in which a call that fitted the released parameters may not fit the current ones."""
    kinds = {kind for _, kind, _ in current}
    by_position = [each for each in current if each[1] in POSITIONAL]
    by_name = {each[0]: each for each in current if each[1] in ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")}
    found, matched = [], []
    for position, (name, kind, default) in enumerate(released):
        if kind.startswith("VAR_"):
            if kind not in kinds:
                found.append(f"{name} is gone")
            continue
        if kind == "KEYWORD_ONLY":
            now = by_name.get(name)
        else:
            now = by_position[position] if position < len(by_position) else None
        matched.append(now)
        if now is None or (kind != "POSITIONAL_ONLY" and by_name.get(name) is not now):
            found.append(f"{name} has moved or is gone")
        elif default is not None and now[2] != default and (name, default) not in CORRECTED_DEFAULTS:
            found.append(f"the default of {name} is {now[2]}, not {default}")
    added = [each for each in current if each not in matched and not each[1].startswith("VAR_")]
    return found + [f"{name} is new and has no default" for name, _, default in added if default is None]


@pytest.mark.parametrize(
    ("changed", "is_break"),
    [
        (lambda x, dim=0, *, keep=False, more=1: None, False),
        (lambda y, dim=0, *, keep=False: None, True),
        (lambda x, dim=1, *, keep=False: None, True),
        (lambda x, *, dim=0, keep=False: None, True),
        (lambda x, dim=0: None, True),
        (lambda x, dim=0, *, keep=False, needed: None, True),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(changed, is_break):
    released = surface.parameters_of(lambda x, dim=0, *, keep=False: None)
    assert bool(breaks(released, surface.parameters_of(changed))) == is_break


def test_names_and_parameters():
    current = surface.python_api()
    assert not RELEASED["python"].keys() - current.keys()
    signatures = {name: each for name, each in RELEASED["python"].items() if each is not None}
    # The signature of an enumeration is Python's own, and differs between its releases.
    if sys.version_info >= (3, 12):
        del signatures["metatensor.symbolic.Kind"]
    assert not {name: found for name, each in signatures.items() if (found := breaks(each, current[name] or []))}


def test_errors_are_caught_by_the_same_classes():
    current = surface.error_bases()
    assert not {name for name, bases in RELEASED["errors"].items() if not set(bases) <= set(current[name])}


def test_flags():
    current = surface.flags()
    assert not {flag for flag, takes in RELEASED["flags"].items() if not set(takes) <= set(current.get(flag, ()))}


@pytest.mark.filterwarnings("ignore")
def test_json_keys_and_exit_statuses():
    current = surface.command_results()
    for command, released in RELEASED["commands"].items():
        now = current[command]
        assert (now["status"], now["error"]) == (released["status"], released["error"]), command
        assert not set(released["keys"]) - set(now["keys"]), command


def test_operators():
    assert not set(RELEASED["operators"]) - set(surface.operator_names())
