"""A program: the source of a module, its inputs, and the data to call it with."""

import importlib.util
import re
import textwrap
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch

import metatensor as mt

HEADER = "import itertools\nimport math\n\nimport torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
# The programs of earlier seeds have no loop over a size, and stay what they are.
FIRST_SEED_WITH_LOOPS = 3_000_000
_files = count()


@dataclass(frozen=True)
class Statement:
    """Lines of `forward`, the variable that they assign if it is new, and the lines of `__init__` that they need."""

    code: str
    assigns: str | None = None
    setup: tuple[str, ...] = ()
    # Whether it is a loop that is written to fool an induction, and so may well stay undecided.
    is_trap: bool = False


@dataclass(frozen=True)
class Program:
    """`shapes` has each input's, in numbers and names of sizes. The input `ids` holds small integers."""

    seed: int
    shapes: dict[str, tuple[int | str, ...]]
    statements: tuple[Statement, ...]

    @property
    def size_names(self):
        return sorted({size for shape in self.shapes.values() for size in shape if isinstance(size, str)})

    @property
    def has_loops(self):
        return self.seed >= FIRST_SEED_WITH_LOOPS

    @property
    def has_trap(self):
        return any(statement.is_trap for statement in self.statements)

    @property
    def specs(self):
        return [
            f"{'int64' if name == 'ids' else 'float32'}[{', '.join(map(str, shape))}]"
            for name, shape in self.shapes.items()
        ]

    @property
    def source(self):
        setup = ["super().__init__()", *[line for each in self.statements for line in each.setup]]
        assigned = [each.assigns for each in self.statements if each.assigns]
        body = [*[each.code for each in self.statements], f"return [{', '.join(['x', *assigned[-3:]])}]"]
        return (
            f"# Seed {self.seed}: {', '.join(self.specs)}\n{HEADER}\n\nclass Net(nn.Module):\n"
            f"    def __init__(self):\n{_indented(setup)}\n\n"
            f"    def forward(self, {', '.join(self.shapes)}):\n{_indented(body)}\n"
        )

    def load(self, folder):
        """The class `Net`, from a file, since tracing reads source lines. Each file has a name of its own."""
        path = folder / f"program_{next(_files)}.py"
        path.write_text(self.source)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module.Net

    def stand_ins(self):
        return [mt.spec(each) for each in self.specs]

    def arrays(self, sizes, draw, is_ordinary=True):
        """Ordinary floats are standard normal. The others are shifted and scaled, to reach rare sides of branches."""
        random = np.random.default_rng([self.seed, draw])
        arrays = []
        for name, shape in self.shapes.items():
            shape = [sizes.get(size, size) for size in shape]
            if name == "ids":
                arrays.append(random.integers(5 if is_ordinary else random.integers(1, 13), size=shape))
            elif is_ordinary:
                arrays.append(random.standard_normal(shape, dtype="float32"))
            else:
                mean, spread = random.choice([-8, -2, -1, -0.5, 0, 0.5, 1, 2, 8]), random.choice([0.1, 1, 1, 5])
                arrays.append(random.normal(mean, spread, shape).astype("float32"))
        return arrays


def tensors(arrays):
    """Copies, since programs write to their inputs."""
    return [torch.tensor(each) for each in arrays]


def names_in(code):
    return set(re.findall(r"\w+", code))


def _indented(lines):
    return textwrap.indent("\n".join(lines), " " * 8)
