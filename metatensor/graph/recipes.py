"""How a model's weights are put together from a checkpoint that names or cuts them differently."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any


class Operation(Enum):
    """What a step does, and what its `numbers` are. The values stand in saved files."""

    # The axis.
    CONCATENATE = "concatenate"
    STACK = "stack"
    # The axes in their new order.
    PERMUTE = "permute"
    # The new shape.
    RESHAPE = "reshape"
    # The axis, its length, and the start and the end of the part that is taken.
    SLICE = "slice"


@dataclass(frozen=True)
class RecipeStep:
    """An operation that only moves the elements of its operands."""

    operation: Operation
    numbers: tuple[int, ...]
    operands: tuple[Recipe, ...]


# A string is the name of an array in the checkpoint.
Recipe = str | RecipeStep
# One way of saving a model: a recipe for each weight that is not saved as it is under its own name.
CheckpointFormat = Mapping[str, Recipe]


def sources_of(recipe: Recipe) -> Iterator[str]:
    """The checkpoint's names that it reads."""
    if isinstance(recipe, str):
        yield recipe
    else:
        for operand in recipe.operands:
            yield from sources_of(operand)


def recipe_to_json(recipe: Recipe) -> Any:
    """A name, or a list of the operation, its numbers and its operands."""
    if isinstance(recipe, str):
        return recipe
    return [recipe.operation.value, recipe.numbers, list(map(recipe_to_json, recipe.operands))]


def recipe_from_json(saved: Any) -> Recipe:
    """The inverse of `recipe_to_json`. It raises ValueError or TypeError for anything else."""
    if isinstance(saved, str):
        return saved
    operation, numbers, operands = saved
    if not operands or any(type(number) is not int for number in numbers):
        raise ValueError("a weight's recipe needs operands and whole numbers")
    return RecipeStep(Operation(operation), tuple(numbers), tuple(map(recipe_from_json, operands)))
