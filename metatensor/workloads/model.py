"""A model that a command names, as it was found."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..symbolic import MetaTensorError

# From the second batch of a step on, each takes the same memory and time.
TRACED_PASSES = 2


class TargetError(MetaTensorError, ValueError):
    """The command's target cannot be found or built."""


class Omission(NamedTuple):
    """Optional inputs that matter for memory, and what to tell a user who gives none of them."""

    names: Sequence[str]
    sentence: str


@dataclass
class Target:
    """A function or a module, and what is known of its inputs."""

    function: Callable[..., Any]
    # Specs for inputs that the user does not give, and sizes to start a trace from.
    default_inputs: dict[str, str] = field(default_factory=dict)
    examples: dict[str, int] = field(default_factory=dict)
    # What the user did not state and we chose, in short sentences.
    assumptions: list[str] = field(default_factory=list)
    # The `quantization_config` of a checkpoint. The module is built without it.
    quantization: Mapping[str, Any] | None = None
    # The most positions that the config allows, by the name of the size that counts them.
    position_limits: dict[str, int] = field(default_factory=dict)
    omissions: Sequence[Omission] = ()
    # Whether `--dtype` was followed when it was built, so that weights in another dtype are meant to be so.
    has_asked_dtype: bool = False
    # The adapter_config.json of a peft adapter. The module is its base model, and is built without it.
    adapter: Mapping[str, Any] | None = None
    # Whether another method of the module stands in for `forward`.
    is_method: bool = False
    # The card that its file has made PyTorch's default device.
    default_device: str | None = None


@dataclass(frozen=True)
class HubOptions:
    """How to build an `hf:` target."""

    trust_remote_code: bool = False
    dtype: str | None = None
    revision: str | None = None
    # Changes to the config as the user typed them, such as `num_hidden_layers=2`.
    config: Sequence[str] = ()
    attention: str | None = None
    has_inputs: bool = False
    # Whether a server loads it, which chooses the dtype in its own way.
    is_served: bool = False
