"""From a command's options to something that can be traced."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ..analysis.paths.search import Progress
from ..api.annotations import annotated_target
from ..api.check import Report, check_source
from ..api.frontends import trace_target
from ..api.memory import Memory, memory_of, on_card
from ..api.program import Program, is_onnx, load
from ..api.shapes import Shapes, shapes_of
from ..core.cards import choosing, chosen_card
from ..core.devices import as_device
from ..core.dtypes import as_dtype
from ..core.layout import Layout
from ..hardware.cards import current_card, find_card, gpu
from ..runtime.errors import DeviceError
from ..symbolic import SpecError, UndecidedError
from ..tensor.specs import declared
from ..tensor.tensor import MetaTensor
from ..tracing.target import TraceTarget
from .build_limits import build_within_limits
from .hub.files import Repository
from .inputs import nested, parse_arguments, parse_inputs, require_fitting, with_omissions
from .model import TRACED_PASSES, HubOptions, Target, TargetError
from .targets import copy_sharing_weights, is_saved, is_torch_module, load_target, on_default_device

if TYPE_CHECKING:
    import torch

_TRAINING_OPTIONS = (
    "loss",
    "optimizer",
    "optimizer_form",
    "checkpointing",
    "fused_loss",
    "offload_activations",
    "accumulation",
    "freeze",
    "lora",
    "world_size",
    "parallel",
    "zero",
    "offload",
)
_SERVING_OPTIONS = ("cache_dtype", "chunk", "card_share", "sampled")
_HUB_OPTIONS = ("revision", "config", "attention")
_MODULE_OPTIONS = (
    "train",
    "decode",
    "serve",
    "autocast",
    "quantize",
    "tensor_parallel",
    "compile",
    "compile_blocks",
    "compile_mode",
)


@dataclass(frozen=True)
class Request:
    """The options that say what to trace."""

    target: str | torch.nn.Module
    inputs: Sequence[str] = ()
    args: Sequence[str] = ()
    dims: Sequence[str] = ()
    frontend: str | None = None
    trust_remote_code: bool = False
    device: str | None = None
    gpu: str | None = None
    dtype: str | None = None
    autocast: str | None = None
    train: bool = False
    decode: bool = False
    loss: str | None = None
    optimizer: str | None = None
    optimizer_form: str | None = None
    checkpointing: bool = False
    fused_loss: bool = False
    offload_activations: bool = False
    accumulation: int | None = None
    freeze: Sequence[str] = ()
    lora: int | None = None
    world_size: int | None = None
    parallel: str | None = None
    zero: int | None = None
    offload: bool = False
    tensor_parallel: int | None = None
    compile: bool = False
    compile_blocks: bool = False
    compile_mode: str | None = None
    quantize: str | None = None
    revision: str | None = None
    config: Sequence[str] = ()
    attention: str | None = None
    serve: bool = False
    cache_dtype: str | None = None
    chunk: int | None = None
    card_share: float | None = None
    sampled: int | None = None

    def check(self, progress: Progress | None = None, proves_loops: bool = True) -> Report:
        """`check` of the target."""
        self._refuse_serving()
        if self.is_saved:
            return check_source(self._loaded(), progress)
        return check_source(self.resolve(), progress, proves_loops)

    def shapes(self, progress: Progress | None = None) -> Shapes:
        """`shapes` of the target."""
        self._refuse_serving()
        if self.is_saved:
            raise SpecError("a saved program holds no source lines; name its model")
        return shapes_of(self.resolve(), progress)

    def estimate_memory(
        self, say: Callable[[str], None] = lambda stage: None, use_cache: bool = False, is_variant: bool = False
    ) -> Memory:
        """`estimate_memory` of the target, on the card if one was named. `say` hears of each stage of the work.

        `is_variant` says that the same model has been sized in a step of this kind with other options.
        """

        def estimate(target: TraceTarget) -> Memory:
            if not (is_variant and self.train):
                return memory_of(target)
            from .first_pass import memory_of_variant

            return memory_of_variant(target)

        def build() -> TraceTarget:
            say("building the model")
            passes = self.accumulation and min(self.accumulation, TRACED_PASSES)
            target = replace(replace(self, accumulation=passes).resolve(), passes=self.accumulation)
            say("tracing")
            return target

        if self.is_saved:
            memory = memory_of(replace(self, gpu=None)._loaded())
        elif use_cache and self.runs_only_installed_code:
            from .trace_cache import cached_memory

            memory = cached_memory(self.cache_key, build, estimate)
        else:
            memory = estimate(build())
        return memory if self.gpu is None else on_card(memory, find_card(self.gpu))

    def resolve(self) -> TraceTarget:
        """The function and inputs that the options describe."""
        if is_onnx(self.target):
            from .onnx_target import target_in_file

            if stray := [name for name in self._given if name not in ("inputs", "dims")]:
                raise SpecError(f"an ONNX model takes --input and --dim, and no --{_flag(stray[0])}")
            return target_in_file(str(self.target), self.inputs, self.dims)
        if self.gpu is None:
            return build_within_limits(self._resolve)
        if as_device(self.device or "cuda").type != "cuda":
            raise SpecError(f"--gpu runs the model on cuda, so it does not go with --device {self.device}")
        with gpu(self.gpu):
            return build_within_limits(replace(self, device=self.device or "cuda")._resolve)

    @property
    def cache_key(self) -> object:
        """What an `hf:` target's traces depend on among the options, with the folder and the card that those name."""
        repository = Repository.named(str(self.target).removeprefix("hf:"), self.revision)
        folder = os.path.abspath(repository.name) if repository.is_local else None
        return self, folder, find_card(self.gpu) if self.gpu else chosen_card()

    @property
    def runs_only_installed_code(self) -> bool:
        """Whether none of the user's files runs, and no repository's code. Only then are traces kept in the cache."""
        return self.is_from_hub and not self.trust_remote_code and ":" not in (self.loss or "")

    @property
    def is_on_card(self) -> bool:
        """Whether the options put the model on a GPU."""
        return self.gpu is not None or as_device(self.device or "cpu").type == "cuda"

    @property
    def is_from_hub(self) -> bool:
        """Whether the target is an `hf:` model."""
        return isinstance(self.target, str) and self.target.startswith("hf:")

    @property
    def is_saved(self) -> bool:
        """Whether the target is a saved program."""
        return isinstance(self.target, str) and not is_onnx(self.target) and is_saved(self.target)

    @property
    def flags(self) -> list[str]:
        """The words that give these options on a command line."""
        words = []
        for name in self._given:
            value, flag = getattr(self, name), f"--{_flag(name)}"
            for item in value if isinstance(value, list | tuple) else [value]:
                words += [flag] if item is True else [flag, str(item).removeprefix("torch.")]
        return words

    @property
    def _given(self) -> list[str]:
        return [name for name, value in vars(self).items() if value and name != "target"]

    def _refuse_serving(self) -> None:
        """Refuse `--serve`: a served model runs only on short rows, so its trace does not tell which lengths work."""
        if self.serve:
            raise SpecError("--serve goes with memory and plan; --decode traces the model with its cache")

    def _loaded(self) -> Program:
        if self._given:
            raise SpecError(f"a saved program cannot be traced again, so it takes no --{_flag(self._given[0])}")
        return load(str(self.target))

    def _resolve(self) -> TraceTarget:
        given = self._given
        if not self.train and (stray := [name for name in given if name in _TRAINING_OPTIONS]):
            raise SpecError(f"--{_flag(stray[0])} goes with --train")
        if not self.serve and (stray := [name for name in given if name in _SERVING_OPTIONS]):
            raise SpecError(f"--{_flag(stray[0])} goes with --serve")
        if len(steps := [name for name in given if name in ("train", "decode", "serve")]) > 1:
            raise SpecError(f"choose either --{steps[0]} or --{steps[1]}")
        if not self.is_from_hub and (stray := [name for name in given if name in _HUB_OPTIONS]):
            raise SpecError(f"--{_flag(stray[0])} goes with an hf: target")
        target = self._target()
        if not (self.inputs or target.default_inputs):
            return self._with_inferred_inputs(target)
        return self._with_inputs(target)

    def _with_inferred_inputs(self, target: Target) -> TraceTarget:
        from .input_parameters import missing_parameters
        from .input_search import infer_inputs

        parameters = missing_parameters(target.function, nested(parse_arguments(self.args)))
        if not parameters:
            return self._with_inputs(target)

        def build(inputs: Sequence[str], args: Sequence[str]) -> TraceTarget:
            plain = Request(self.target, inputs, [*self.args, *args])
            call = plain._call(target, *parse_inputs(target, inputs, ()))
            return plain._traced_step(target, call) if is_torch_module(target.function) else call

        weights = target.function.parameters() if is_torch_module(target.function) else ()
        weight = next((weight for weight in weights if weight.is_floating_point() and not weight.is_meta), None)
        floats = "float32" if weight is None else str(weight.dtype).removeprefix("torch.")
        device = (target.default_device or "cpu") if weight is None else str(weight.device)
        try:
            found = infer_inputs(self.target, parameters, build, floats, device)
        except UndecidedError as error:
            if not (self.is_on_card and isinstance(error.__cause__, DeviceError)):
                raise
            # The code itself puts tensors on the card, so it works only once the model and its inputs are there.
            if is_torch_module(target.function):
                Request(self.target, device=self.device)._prepared(target)
            found = infer_inputs(self.target, parameters, build, floats, str(self.device))
        if self.loss is not None:
            own = shlex.join(word for text in found.inputs for word in ("--input", text))
            raise SpecError(
                f"the inputs of a loss are not inferred. The model works with {own}; give that, and then the labels "
                "that --loss needs, such as --input 'labels=int64[batch]'"
            )
        stated = replace(self, inputs=found.inputs, args=[*self.args, *found.args])
        return stated._with_inputs(replace(target, assumptions=[*found.sentences, *target.assumptions]))

    def _with_inputs(self, target: Target) -> TraceTarget:
        positional, named = parse_inputs(target, self.inputs, self.dims)
        call = self._call(target, positional, named)
        if is_torch_module(target.function):
            target = self._prepared(with_omissions(target, positional, named))
            step = replace(self._traced_step(target, call), stated_sizes=target.examples if self.is_from_hub else {})
            return replace(step, assumptions=target.assumptions, position_limits=target.position_limits)
        if stray := [name for name in self._given if name in _MODULE_OPTIONS]:
            raise TargetError(f"--{_flag(stray[0])} needs a torch.nn.Module as the target")
        return replace(call, assumptions=target.assumptions)

    def _call(self, target: Target, positional: Sequence[Layout], named: Mapping[str, Layout]) -> TraceTarget:
        plain = parse_arguments(self.args)
        if twice := sorted(plain.keys() & named.keys()):
            raise SpecError(f"{twice[0]} is both an --input and an --arg")
        args = tuple(map(self._input, positional))
        kwargs = nested({**{name: self._input(item) for name, item in named.items()}, **plain})
        with on_default_device(target.default_device):
            if not positional and not named:
                return annotated_target(target.function, kwargs)
            if self.loss is None:
                require_fitting(target.function, args, kwargs)
            return trace_target(target.function, args, kwargs)

    def _traced_step(self, target: Target, call: TraceTarget) -> TraceTarget:
        """The call of a module, as a step of the kind that the options ask for."""
        step = self._step(target, len(call.args) + len(call.kwargs))
        with on_default_device(target.default_device):
            return trace_target(step, call.args, call.kwargs, call.check_result)

    def _target(self) -> Target:
        if isinstance(self.target, str):
            hub = HubOptions(self.trust_remote_code, self.dtype, self.revision, self.config, self.attention)
            hub = replace(hub, is_served=self.serve)
            as_module = any(name in _MODULE_OPTIONS for name in self._given)
            with self._showing_card():
                return load_target(self.target, self.frontend, bool(self.inputs), hub, as_module)
        if not is_torch_module(self.target):
            raise TargetError(f"the target must be a torch.nn.Module or text, not a {type(self.target).__name__}")
        return Target(copy_sharing_weights(self.target))

    def _showing_card(self) -> AbstractContextManager[object]:
        """A block in which the user's files find a card on import, also if only --device names one."""
        return choosing(current_card()) if self.is_on_card and not self.is_from_hub else nullcontext()

    def _input(self, layout: Layout) -> MetaTensor:
        dtype = as_dtype(self.dtype) if self.dtype and layout.dtype.is_floating_point else layout.dtype
        return declared(layout.replace(dtype=dtype, device=as_device(self.device) if self.device else layout.device))

    def _prepared(self, target: Target) -> Target:
        from .preparation import Preparation, prepared

        return prepared(target, Preparation(self.device, self.dtype, self.quantize, self.lora, self.train, self.serve))

    def _step(self, target: Target, input_count: int) -> Callable[..., Any]:
        from ..torch.steps import methods, serving, steps
        from .losses import find_loss

        model = target.function
        assert is_torch_module(model)
        if target.is_method and not any(name in _MODULE_OPTIONS for name in self._given):
            return methods.method_step(model)
        names = [name for name in (*_TRAINING_OPTIONS, "tensor_parallel", "autocast") if name != "lora"]
        options = {name: getattr(self, name) for name in names if getattr(self, name)}
        if self.compile or self.compile_blocks or self.compile_mode:
            if self.serve or self.decode:
                raise SpecError("--compile goes with training and with a plain forward pass, not with a KV cache")
            options |= {"compile": "blocks" if self.compile_blocks else True, "compile_mode": self.compile_mode}
        if self.loss is not None:
            with self._showing_card():
                options["loss"] = find_loss(self.loss, self.target, input_count)
        if self.serve:
            options |= {name: getattr(self, name) for name in _SERVING_OPTIONS if getattr(self, name) is not None}
            if self.quantize is None and (target.quantization or {}).get("kv_cache_scheme"):
                options.setdefault("cache_dtype", "fp8")
            return serving.serve_step(model, **options)
        if self.train:
            return steps.train_step(model, like_trainer=self.is_from_hub, **options)
        return (steps.decode_step if self.decode else steps.inference_step)(model, **options)


def _flag(name: str) -> str:
    return {"inputs": "input", "args": "arg", "dims": "dim"}.get(name, name).replace("_", "-")
