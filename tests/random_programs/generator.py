"""Drawing a program, one statement at a time.

Each statement is tried in eager at a few pilot sizes. Most that fail there are drawn again, so that programs get deep,
but some stay, so that programs fail too. Nothing of ours has a say in what is kept.
"""

import random
import re

import torch
from torch import nn

from . import loops, templates
from .program import FIRST_SEED_WITH_LOOPS, HEADER, Program, Statement, tensors

INPUTS = (
    dict(x=("b", "n", 4), y=("b", "n"), ids=("b", "n")),
    dict(x=("b", 3, "n"), y=("m", "n"), ids=("b",)),
    dict(x=("b", 2, "n", "m"), y=("n", "m"), ids=("n",)),
    dict(x=("b", "n"), y=("n", 4), ids=("b", "n")),
    dict(x=("b", "n", 4), y=("b", "m", 4), ids=("m",)),
    dict(x=("n",), y=("m",), ids=("n",)),
)
PILOTS = dict(b=2, n=6, m=4), dict(b=3, n=5, m=7)
# How often a statement is kept although it fails at some of the pilot sizes, or at all of them.
KEEP_IF_SOME_FAIL, KEEP_IF_ALL_FAIL = 0.3, 0.015
MOST_ELEMENTS = 4000
# The share of programs in which all that comes from `x` has a gradient.
WITH_GRADIENTS = 0.3

EXPRESSIONS = [*templates.VIEWS, *templates.INDEXING, *templates.ARITHMETIC, *templates.CONVOLUTIONS]
# Each family of statements with its weight.
FAMILIES = (
    (["{new} = " + each for each in templates.VIEWS], 5),
    (["{new} = " + each for each in templates.INDEXING], 3),
    (["{new} = " + each for each in templates.ARITHMETIC], 4),
    (["{new} = " + each for each in templates.CONVOLUTIONS], 4),
    (["{new} = " + each for each in templates.SELECTIONS], 1.5),
    (["{new} = {size}", "{new} = {size}", "{new} = {value}"], 1),
    (templates.WRITES, 3),
    (templates.BACKWARD, 2),
    (templates.CONTROL, 2),
    (templates.TRIES, 1),
    (templates.VALUE_BRANCHES, 0.7),
    (templates.STATE, 1.5),
)
# For the seeds with loops.
LOOP_FAMILIES = ((loops.LOOPS, 3), (loops.TRAPS, 2))
# Beside the one that each of their programs has.
MORE_LOOPS = 0.5
CHOICES = dict(
    **loops.CHOICES,
    k=["2", "2", "3", "4"],
    small=["0", "1", "2"],
    step=["1", "2"],
    bound=["2", "3", "5", "8"],
    index=["0", "0", "-1", "1", "2", "-2"],
    threshold=["0.1", "-0.3", "0.7"],
    factor=["0.5", "1.5", "2.0", "0.7"],
    flag=["True", "False"],
    slice=["1:", ":-1", "::2", "1::2", ":{k}", "-{k}:", "1:-1", ":{size}", "{size}:", "-({size}):", ":"],
    dim=["{t}.shape[{axis}]", "{t}.size({axis})", "len({t})", "{u}.shape[-1]", "len({u})"],
    size=[f"({each})" if " " in each else each for each in templates.SIZES],
    real=templates.REALS,
    value=templates.VALUES,
    size_test=templates.SIZE_TESTS,
    value_test=templates.VALUE_TESTS,
    view=templates.VIEWS,
    tensor=EXPRESSIONS,
)
# What `__init__` does for each kind of state, with `{}` for the attribute's name.
STATE = dict(
    weight="self.{} = nn.Parameter(torch.tensor(0.75))",
    buffer='self.register_buffer("{}", torch.ones(1))',
    table='self.register_buffer("{}", torch.arange(8.0))',
    counter="self.{} = 0",
    history="self.{} = []",
    cache="self.{} = None",
)
# The pilot's size of `{t}` along these axes, for layers that must be built for it.
AXES = dict(second=1, last=-1, second_last=-2, third_last=-3)


class Fields:
    """Fills in the templates of one statement. `{t}` and `{u}` are tensors, and `{new}` is a new variable."""

    def __init__(self, draw, variables, serial):
        self.draw, self.serial, self.setup = draw, serial, []
        names = [name for name, each in variables.items() if torch.is_tensor(each) and each.is_floating_point()]
        self.numbers = [name for name, each in variables.items() if type(each) is int and name.startswith("v")]
        # Later tensors are likelier, so that statements build on each other.
        first, second = draw.choices(names, weights=[(1 + index) ** 2 for index in range(len(names))], k=2)
        self.shape = variables[first].shape
        self.fixed = dict(t=first, u=second, new=f"v{serial}")
        self.fixed |= {name: f"{name}{serial}" for name in loops.VARIABLES}

    def fill(self, template):
        # A size or an axis that a template names twice is the same one.
        drawn = {}

        def text_of(match):
            field = match[1]
            if field not in drawn or field not in ("size", "axis"):
                drawn[field] = self._text(field)
            return drawn[field]

        return re.sub(r"<<(.*?)>>", self._layer, re.sub(r"\{(\w+)\}", text_of, template))

    def _text(self, field):
        rank = len(self.shape)
        if field in self.fixed:
            return self.fixed[field]
        if field == "along":
            return self.fixed.setdefault(field, self._text("axis"))
        if field in STATE:
            self.setup.append(STATE[field].format(f"{field}{self.serial}"))
            return self.fixed.setdefault(field, f"self.{field}{self.serial}")
        if field in AXES:
            return str(self.shape[AXES[field]]) if -rank <= AXES[field] < rank else "1"
        if field in ("axis", "other_axis"):
            return str(self.draw.randrange(-1, max(rank, 1)))
        if field == "permutation":
            return str(self.draw.sample(range(rank), rank))
        if field in ("size", "dim") and self.numbers and self.draw.random() < 0.4:
            return self.draw.choice(self.numbers)
        return self.fill(self.draw.choice(CHOICES[field]))

    def _layer(self, match):
        name = f"self.layer{self.serial}_{len(self.setup)}"
        self.setup.append(f"{name} = {match[1]}")
        return name


def generate(seed):
    """The same program for the same seed."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    empty = Program(seed, draw.choice(INPUTS), ())
    pilots = [_variables(empty, sizes) for sizes in PILOTS]
    statements, length = [], draw.randint(3, 9) if seed < FIRST_SEED_WITH_LOOPS else draw.randint(2, 5)
    if draw.random() < WITH_GRADIENTS:
        statements.append(Statement("x = x * self.scale", setup=(STATE["weight"].format("scale"),)))
        pilots = [_after(statements[0], each) for each in pilots]
    first_loop = draw.randrange(len(statements), length) if seed >= FIRST_SEED_WITH_LOOPS else None
    while pilots and len(statements) < length:
        is_loop = first_loop is not None and (len(statements) == first_loop or draw.random() < MORE_LOOPS / length)
        families = LOOP_FAMILIES if is_loop else FAMILIES
        (family,) = draw.choices([each for each, _ in families], weights=[weight for _, weight in families])
        template, fields = draw.choice(family), Fields(draw, pilots[0], len(statements))
        code = fields.fill(template)
        statement = Statement(
            code, fields.fixed["new"] if "{new}" in template else None, tuple(fields.setup), family is loops.TRAPS
        )
        survivors = [after for each in pilots if (after := _after(statement, each)) is not None]
        if any(torch.is_tensor(one) and one.numel() > MOST_ELEMENTS for each in survivors for one in each.values()):
            continue
        if len(survivors) == len(pilots) or draw.random() < (KEEP_IF_SOME_FAIL if survivors else KEEP_IF_ALL_FAIL):
            statements.append(statement)
            pilots = survivors
    return Program(seed, empty.shapes, tuple(statements))


def _variables(program, sizes):
    variables = dict(zip(program.shapes, tensors(program.arrays(sizes, 0))), self=nn.Module())
    exec(HEADER, variables)
    return variables


def _after(statement, variables):
    """The variables once the statement has run, or None if it fails."""
    variables = dict(variables)
    try:
        # A pilot goes on past a `return`, since other sizes will.
        exec("\n".join([*statement.setup, re.sub("return .*", "pass", statement.code)]), variables)
    except Exception:
        return None
    return variables
