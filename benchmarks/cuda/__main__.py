"""`make cuda ARGS=card.json`: compare a file that record.py wrote with our estimates of the same steps."""

import argparse
import json
import os
import statistics
import warnings
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch

import metatensor as mt
from metatensor.hardware.cards import find_card
from metatensor.runtime.errors import InternalError
from metatensor.torch import fake_mode, function

from .record import FORMAT, STEPS, VARIABLES, Call

FIGURES = "allocated", "reserved", "total", "seconds"


def estimate(name, device):
    """Our row for a step, with the keys of a recorded one."""
    step = STEPS[name]
    try:
        with fake_mode():
            arguments = step.prepared(device)
        at = mt.estimate_memory(function(lambda *given: step.run(*given)), *arguments).at()
    except (mt.UndecidedError, mt.UnsupportedOpError, InternalError) as error:
        return {"failed": str(error).partition("\n")[0]}
    except Exception as error:
        return {"refused": str(error).partition("\n")[0]}
    if at.left_eager:
        return {"failed": f"it was not scheduled: {at.left_eager}"}
    if isinstance(step, Call):
        return {}
    if device == "cpu":
        return {"allocated": at.peak}
    if not at.fits_on_card():
        return {"refused": "out of memory"}
    return {**at.allocator()._asdict(), "total": at.total(), "seconds": at.seconds}


def compare(record, card):
    """Print a line for each step and a summary. Return the number of steps whose refusal we have wrong."""
    errors, wrong, judged = {figure: [] for figure in FIGURES}, 0, 0
    print(f"{'step':30} {'real MiB':>9} {'real ms':>9}", *[f"{figure:>9}" for figure in FIGURES])
    for name, real in record["steps"].items():
        with nullcontext() if card is None else mt.gpu(card):
            ours = {} if "failed" in real else estimate(name, record["device"])
        if "failed" in real or "failed" in ours:
            print(f"{name:30} left out, {'there' if 'failed' in real else 'here'}: {(ours | real)['failed']}")
            continue
        judged += 1
        if ("refused" in real) != ("refused" in ours):
            wrong += 1
            print(
                f"{name:30} WRONG, refused only {'there' if 'refused' in real else 'here'}: {(ours | real)['refused']}"
            )
        elif "allocated" not in real:
            print(f"{name:30} {'refused' if 'refused' in real else 'runs'}, as we say")
        else:
            ratios = {figure: ours[figure] / real[figure] - 1 for figure in FIGURES if ours.get(figure)}
            for figure, error in ratios.items():
                errors[figure].append(abs(error))
            cells = [f"{ratios[figure]:+9.1%}" if figure in ratios else " " * 9 for figure in FIGURES]
            print(f"{name:30} {real['allocated'] / 2**20:9.1f} {real['seconds'] * 1e3:9.2f}", *cells)
    print()
    for figure, found in errors.items():
        if found:
            print(f"{figure}: median error {statistics.median(found):.1%}, worst {max(found):.1%}, of {len(found)}")
    print(f"refusals: {judged - wrong} of {judged} steps run or are refused as we say")
    return wrong


def read(path):
    record = json.loads(path.read_text())
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise ValueError(f"it is not of this record.py, whose format is {FORMAT}")
    if unknown := record["steps"].keys() - STEPS.keys():
        raise ValueError(f"there is no step {min(unknown)}")
    return record


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--gpu", metavar="CARD", help="a card's name or .toml file, if the file's card is not known")
    options = parser.parse_args(words)
    try:
        record = read(options.file)
        card = None if record["device"] == "cpu" else options.gpu or record["card"]
        if card is not None:
            find_card(card)
    except (OSError, ValueError, mt.SpecError) as error:
        parser.error(f"{options.file} cannot be compared: {error}")
    print(f"{record['card']} with PyTorch {record['torch']}; errors are ours against the real figures")
    if record["torch"].split(".")[:2] != torch.__version__.split(".")[:2]:
        print(f"warning: the estimates follow PyTorch {torch.__version__}; install the file's release to judge them")
    with mock.patch.dict(os.environ), warnings.catch_warnings(action="ignore"):
        for name in VARIABLES:
            os.environ.pop(name, None)
        os.environ.update({name: text for name, text in record["variables"].items() if name in VARIABLES})
        return int(compare(record, card) > 0)


if __name__ == "__main__":
    raise SystemExit(main())
