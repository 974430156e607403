"""The group of all commands, and those that have no file of their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from .. import __version__
from ..graph.io.container import PROGRAM_FILE
from ..graph.io.outputs import ONNX_MODEL, reserving
from ..symbolic import SpecError
from .dry_run import dry_run
from .entries import prints_outcomes
from .memory import memory
from .options import request_options, target_argument
from .outcomes import FAULT, STATUS_OF_VERDICT, Commands, Outcome, prints_outcome, progress_line, watchable, writes
from .plan import plan
from .streams import plain_warnings

# Each command imports what it needs, so that `--help` answers at once.
if TYPE_CHECKING:
    from ..analysis.paths.search import Progress
    from ..api.check import Report


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, message="metatensor %(version)s")
def main() -> None:
    """Check, size and run models on tensors that hold no data.

    TARGET is file.py:name, 'file.py:Net(64, heads=4).method', package.module:name, hf:ID_OR_FOLDER, model.onnx,
    model.pt2 or a saved program.

    \b
      metatensor check net.py:Net
      metatensor memory net.py:Net --train --gpu t4 --fit batch
      metatensor dry-run --gpu t4 train.py --batch-size 64
    """


main.add_command(memory)
main.add_command(plan)
main.add_command(dry_run)


def _checked(options: dict[str, Any], proves_loops: bool = True) -> Report:
    from ..workloads.request import Request

    with progress_line() as say:
        return Request(**options).check(_counting_paths(say), proves_loops)


def _counting_paths(say: Callable[[str], None]) -> Progress:
    return lambda traced, waiting: say(f"{traced} paths traced, {waiting} waiting")


def _status_of(report: Report, strict: bool) -> int:
    return FAULT if strict and report.warnings else STATUS_OF_VERDICT[report.verdict]


_strict = click.option("--strict", is_flag=True, help="Exit with 1 if there is a warning.")


@main.command
@watchable
@prints_outcomes
@target_argument(required=False)
@request_options
@click.option("--summary", is_flag=True, help="Also print the module tree with shapes, parameters and FLOPs.")
@click.option("--depth", type=click.IntRange(0), help="Print the summary, down to this level of modules.")
@click.option("--verbose", is_flag=True, help="Also say of each size whether its rows are independent.")
@_strict
def check(summary: bool, depth: int | None, verbose: bool, strict: bool, **request: Any) -> Outcome:
    """Say for which sizes a model works, and why others fail.

    Without a target, check each [[tool.metatensor.check]] of pyproject.toml.
    """
    from ..report import data, diagnostics, text

    report, summary = _checked(request), summary or depth is not None
    return Outcome(
        lambda: text.check_text(report, summary, depth, verbose),
        lambda: data.check_data(report, summary, depth),
        _status_of(report, strict),
        diagnostics=lambda: diagnostics.check_diagnostics(report, strict),
    )


@main.command
@watchable
@prints_outcome
@target_argument()
@request_options
@_strict
@click.option("-o", "--output", type=click.Path(dir_okay=False), help="Write a copy of an ONNX model with its shapes.")
@writes("output", ONNX_MODEL)
def shapes(strict: bool, output: str | None, **request: Any) -> Outcome:
    """Print the model's source with the shapes of each line."""
    from ..api.program import is_onnx
    from ..report import data
    from ..workloads.request import Request

    if output is not None and not is_onnx(request["target"]):
        raise SpecError("-o goes with an .onnx target")
    with progress_line() as say:
        found = Request(**request).shapes(_counting_paths(say))
    if output is not None:
        found.save(output)
    return Outcome(
        lambda: repr(found) if output is None else f"{found.report}\n\nsaved {len(found.lines)} shapes to {output}",
        lambda: data.shapes_data(found),
        _status_of(found.report, strict),
        written=output,
    )


@main.command
@prints_outcome
@target_argument()
@request_options
@click.option(
    "-o", "--output", required=True, type=click.Path(dir_okay=False), help="The file to write, such as model.mtp."
)
@writes("output", PROGRAM_FILE)
def trace(output: str, **request: Any) -> Outcome:
    """Save every path that works, to be run without PyTorch."""
    from ..api.check import runnable_program
    from ..report import data, text

    # The verdict is about the file, which can hold only loops whose rounds are all there.
    report = _checked(request, proves_loops=False)
    program = runnable_program(report)
    if program is not None:
        program.save(output)
    return Outcome(
        lambda: text.saved_text(report, program, output),
        lambda: data.check_data(report) | {"saved": None if program is None else output},
        STATUS_OF_VERDICT[report.verdict],
        written=output,
    )


@main.command
@prints_outcome
@click.argument("program")
@click.option("--weights", type=click.Path(), help="A .safetensors, .npz, .pt or .bin file, or a folder.")
@click.option(
    "--input", "inputs", multiple=True, metavar="[NAME=]FILE", help="An input: a .npy file, or with --over a .zarr too."
)
@click.option(
    "-o", "--output", type=click.Path(), help="An .npz file for the results, a .npy for one, or with --over a .zarr."
)
@click.option("--executor", default="numpy", help="numpy (the default), torch, or an installed one.")
@click.option("--seed", type=click.IntRange(0), help="For random operators.")
@click.option("--over", metavar="SIZE", help="Run in chunks of this size, such as batch, on Dask.")
@click.option("--scheduler", metavar="ADDRESS", help="With --over: a Dask cluster to use in place of local threads.")
@click.option("--memory", metavar="BYTES", help="With --over: what one chunk may take, such as 256MiB.")
def run(
    program: str,
    weights: str | None,
    inputs: Sequence[str],
    output: str | None,
    executor: str,
    seed: int | None,
    over: str | None,
    scheduler: str | None,
    memory: str | None,
) -> Outcome:
    """Compute the results of a saved program or an ONNX model."""
    from ..api.program import load
    from ..api.text import table
    from .arrays import array_format, inputs_in_order, read_array, write_arrays

    if over is None and (scheduler is not None or memory is not None):
        raise SpecError("--scheduler and --memory go with --over")
    if over is None and output is not None and output.rstrip("/").lower().endswith(".zarr"):
        raise SpecError("a Zarr store as the output needs --over")
    if over is not None and executor != "numpy":
        raise SpecError("--over runs on the numpy executor only")
    if over is None:
        with plain_warnings(), reserving(output, array_format(output).require_replaceable):
            loaded = load(program)
            arrays = inputs_in_order(loaded, inputs, read_array)
            shown = write_arrays(loaded.run(*arrays, weights=weights, executor=executor, seed=seed), output)
    else:
        from .chunked import cluster_at, open_array, reserving_store, stream_arrays

        with plain_warnings(), reserving_store(output) as store:
            loaded = load(program)
            arrays = inputs_in_order(loaded, inputs, open_array)
            with cluster_at(scheduler) as client:
                lazy = loaded.map(*arrays, over=over, weights=weights, memory=memory, seed=seed)
                shown = stream_arrays(lazy, store, client)
    return Outcome(
        lambda: "\n".join(table(list(shown.items()), "")), lambda: {"outputs": shown, "saved": output}, written=output
    )


@main.command
@prints_outcome
def ops() -> Outcome:
    """List the operators that have rules, with their executors."""
    from ..api.operators import list_operators
    from ..api.text import table

    rows = list_operators()
    return Outcome(
        lambda: "\n".join(table([(row.name, " ".join(row.executors)) for row in rows], "")),
        lambda: [vars(row) for row in rows],
    )
