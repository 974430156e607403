"""A program's paths as the bytes of a file, and back."""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..analysis.paths.explorer import Path
from ..analysis.paths.index_checks import index_checks
from ..graph.recipes import CheckpointFormat


def encode_paths(
    paths: Sequence[Path], formats: Sequence[CheckpointFormat], with_parameters: bool
) -> list[bytes | memoryview]:
    """The parts of a file. It holds each call's scratch, and the layout choices that this rests on."""
    from ..graph.io.saving import encode
    from ..hardware.scratch import scratch_of

    graphs, nbytes = [], {}
    for path in paths:
        scratch = scratch_of(path.graph, path.layouts_at)
        graphs.append(replace(path.graph, layout_choices=scratch.layout_choices))
        nbytes.update(scratch.nbytes)
    return encode(graphs, nbytes, formats, with_parameters=with_parameters)


def read_paths(file: str | os.PathLike[str]) -> list[Path]:
    """The paths in a saved file."""
    from ..graph.io.container import read

    return _decode(*read(file), file)


def decode_paths(data: bytes) -> list[Path]:
    """The paths in what `encode_paths` gave."""
    from ..graph.io.container import unpack

    name = "the pickled program"
    return _decode(*unpack(io.BytesIO(data), len(data), name), name)


def _decode(document: dict[str, Any], data: memoryview, name: str | os.PathLike[str]) -> list[Path]:
    from ..graph.io.loading import decode

    # The index checks read the calls' arguments, so malformed ones show now.
    return [Path(graph) for graph in decode(document, data, name, validate=index_checks)]
