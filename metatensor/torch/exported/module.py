"""An exported program as a module, so that it is traced as any other model is."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ... import torch_private
from ...core.checks import require
from ...core.layout import Layout
from ...runtime.errors import OperatorError
from ...runtime.foreign_text import printable
from ...runtime.locations import SourceLocation
from ...symbolic import Dim, Size, Substitution, UndecidedError, symbols_of
from ...tracing.dispatch import current
from ..trace.mode import fake_mode
from .archive import Archive, Document, device_of, dtype_of, reading
from .formulas import formula, input_size, symbol_name
from .interpreter import Program
from .outputs import filled, result_tree

_STATE = {"parameter": "parameter_name", "buffer": "buffer_name", "tensor_constant": "tensor_constant_name"}


class _Axis(NamedTuple):
    """The size `slope * symbol + rest`. Export allows an input no other formula."""

    symbol: str | None
    slope: int
    rest: int


def _axis_of(size: Size) -> _Axis:
    if isinstance(size, int):
        return _Axis(None, 0, size)
    (symbol,) = symbols_of(size)
    rest, at_one = (Substitution({symbol.name: value})(size) for value in (0, 1))
    return _Axis(symbol.name, at_one - rest, rest)


class ExportedModule(nn.Module):
    """Its inputs are the program's tensors, by their flat names. It refuses the sizes that the program does."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.name = printable(os.path.basename(path))
        # For each input: its axes, and its spec in the file's own symbols.
        self._axes: dict[str, list[_Axis]] = {}
        self.specs: dict[str, str] = {}
        self.examples: dict[str, int] = {}
        self.lacks_values = False
        with reading(path):
            self._read(Archive(path))

    def _read(self, archive: Archive) -> None:
        document = archive.document
        graph, signature = document["graph_module"]["graph"], document["graph_module"]["signature"]
        self._program = Program(graph)
        self._guards = list(map(str, document.get("guards_code", ())))
        self._ranges = {
            name: (ends["min_val"], ends["max_val"]) for name, ends in document["range_constraints"].items()
        }
        self._returned = ["user_output" in output for output in signature["output_specs"]]
        self._result_tree = result_tree(document["graph_module"], sum(self._returned))
        # For each of the graph's inputs: "input", "state" or "constant", with its name or its value.
        self._sources: list[tuple[str, Any]] = []
        tied: dict[int, torch.Tensor] = {}
        for entry in signature["input_specs"]:
            ((kind, spec),) = entry.items()
            if kind in _STATE:
                meta = graph["tensor_values"][spec["arg"]["name"]]
                self._add_state(spec[_STATE[kind]], archive.tensor(spec[_STATE[kind]]), meta, kind == "parameter", tied)
            elif kind == "constant_input":
                self._sources.append(("constant", next(iter(spec["value"].values()))))
            elif kind == "user_input" and "as_tensor" in spec["arg"]:
                name = spec["arg"]["as_tensor"]["name"]
                self._add_input(name, graph["tensor_values"][name])
            else:
                raise UndecidedError(f"{self.name} has an input that is neither a tensor nor a constant")

    def _add_state(
        self, name: str, stored: torch.Tensor | None, meta: Document, is_parameter: bool, tied: dict[int, torch.Tensor]
    ) -> None:
        tensor, device = tied.get(id(stored)), device_of(meta["device"])
        if tensor is None:
            self.lacks_values |= stored is None
            with nullcontext() if stored is not None and device.type == "cpu" else fake_mode():
                sizes = [size["as_int"] for size in meta["sizes"]]
                tensor = torch.empty(sizes, dtype=dtype_of(meta["dtype"])) if stored is None else stored
                tensor = tensor.to("cpu" if device.type == "meta" else device)
                tensor = nn.Parameter(tensor, meta["requires_grad"]) if is_parameter else tensor
            if stored is not None:
                tied[id(stored)] = tensor
        *path, last = name.split(".")
        owner: nn.Module = self
        for part in path:
            owner = getattr(owner, torch_private.CHILD_TABLE).setdefault(part, nn.Module())
        getattr(owner, torch_private.PARAMETER_TABLE if is_parameter else torch_private.BUFFER_TABLE)[last] = tensor
        self._sources.append(("state", name))

    def _add_input(self, name: str, meta: Document) -> None:
        sizes: list[Size] = []
        for size in meta["sizes"]:
            if "as_int" in size:
                sizes.append(int(size["as_int"]))
                continue
            sizes.append(formula(size["as_expr"]["expr_str"], lambda node: (own := symbol_name(node)) and Dim(own)))
            if isinstance(sizes[-1], Dim) and size["as_expr"].get("hint"):
                self.examples[sizes[-1].name] = int(size["as_expr"]["hint"]["as_int"])
        dtype, device = str(dtype_of(meta["dtype"])).removeprefix("torch."), device_of(meta["device"])
        self._axes[name] = list(map(_axis_of, sizes))
        self.specs[name] = f"{dtype}[{', '.join(map(str, sizes))}]" + ("" if device.type == "cpu" else f"@{device}")
        self._sources.append(("input", name))

    @property
    def signature(self) -> inspect.Signature:
        return inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in self.specs]
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs, recorder = self.signature.bind(*args, **kwargs).arguments, current()
        state = dict([*self.named_parameters(remove_duplicate=False), *self.named_buffers(remove_duplicate=False)])
        tables = {"input": inputs, "state": state}
        try:
            recorder.location = SourceLocation(node="inputs")
            self._require_exported_sizes({name: tensor._handle.value.layout for name, tensor in inputs.items()})
            results = self._program.run(
                [tables[kind][item] if kind in tables else item for kind, item in self._sources]
            )
        except OperatorError as error:
            error.place = error.place or recorder.location
            raise
        finally:
            recorder.location = None
        outputs = [result for result, is_returned in zip(results, self._returned) if is_returned]
        return filled(self._result_tree, outputs)

    def _require_exported_sizes(self, layouts: Mapping[str, Layout]) -> None:
        bound: dict[str, Size] = {}
        for name, layout in layouts.items():
            reason = f"{name} was exported as {self.specs[name]}"
            require(layout.ndim == len(self._axes[name]), "{}", reason)
            for (symbol, slope, rest), size in zip(self._axes[name], layout.shape):
                value = bound.setdefault(symbol, (size - rest) // slope) if symbol else 0
                require(size == slope * value + rest, "{}", reason)
        for name, size in bound.items():
            low, high = self._ranges.get(name, (None, None))
            # A least size of 2 is only export's way to reason, and the program takes 1 as well.
            require(low is None or low <= 2 or size >= low, "{} was exported for at least {}", name, low)
            require(high is None or size <= high, "{} was exported for at most {}", name, high)
        for guard in self._guards:
            require(formula(guard, partial(input_size, layouts=layouts)), "the program was exported under this guard")
