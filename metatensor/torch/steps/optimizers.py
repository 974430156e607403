"""Optimizers by name, and which of a model's parameters each one updates."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ... import torch_private, transformers_private
from ...symbolic import SpecError, UndecidedError
from ...tracing.dispatch import current
from .bnb_optimizers import BitsAndBytesOptimizer

OptimizerFactory = Callable[..., Optimizer]
# Each of a model's parameters with the tensor that is updated for it: itself, a rank's shard, or a copy on the host.
Updated = Sequence[tuple[Tensor, Tensor]]
_FORMS: dict[str | None, dict[str, bool]] = {
    None: {},
    "loop": {"foreach": False},
    "foreach": {"foreach": True},
    "fused": {"fused": True},
}
_MUON = getattr(torch.optim, "Muon", None)
_EMBEDDINGS = nn.Embedding, nn.EmbeddingBag
# As bitsandbytes and transformers' `optim` spell them, without underscores.
_BITSANDBYTES = re.compile(r"(?P<paged>paged)?(?P<rule>adamw?|lion)(bnb)?(?P<bits>8bit|32bit)?")


def find_optimizer(optimizer: str | OptimizerFactory) -> OptimizerFactory:
    """A class of `torch.optim`, or a model of one of bitsandbytes' optimizers, such as `paged_adamw_8bit`."""
    if not isinstance(optimizer, str):
        return optimizer
    found = _BITSANDBYTES.fullmatch(re.sub("[-_]", "", optimizer.lower()))
    if found and (found["paged"] or found["bits"]):
        moments, bits = 1 if found["rule"] == "lion" else 2, 8 if found["bits"] == "8bit" else 32
        return partial(BitsAndBytesOptimizer, moments=moments, bits=bits, is_paged=bool(found["paged"]))
    classes = {
        name.lower(): member
        for name, member in vars(torch.optim).items()
        if isinstance(member, type) and name != "Optimizer"
    }
    if optimizer.lower() == "muon" and _MUON is None:
        raise UndecidedError(f"PyTorch {torch.__version__} has no Muon, which came with 2.9")
    if optimizer.lower() not in classes:
        raise SpecError(f"there is no optimizer named {optimizer!r}; try adamw, adam, sgd, adafactor or adamw8bit")
    return classes[optimizer.lower()]


class OptimizerChoice:
    """An optimizer with its options. Raises `SpecError` if they do not go together.

    With `like_trainer`, the defaults are those of the installed Trainer of transformers: AdamW is fused in recent
    releases, and an 8-bit optimizer keeps float32 moments for embeddings.
    """

    def __init__(
        self, optimizer: str | OptimizerFactory, form: str | None, options: Mapping[str, Any], like_trainer: bool
    ) -> None:
        if form not in _FORMS:
            raise SpecError(f"optimizer_form is loop, foreach or fused, not {form!r}")
        self._factory, self._like_trainer = find_optimizer(optimizer), like_trainer
        if self._factory is torch.optim.LBFGS:
            raise SpecError("LBFGS runs the model as often as its values decide; write that step as a function")
        has_form = form is not None or not options.keys().isdisjoint(("foreach", "fused"))
        trainer_fuses = torch_private.RELEASE >= (2, 8) and not transformers_private.is_before(4, 55)
        if like_trainer and trainer_fuses and not has_form and self._factory in (torch.optim.AdamW, _MUON):
            form = "fused"
        self._form = _FORMS[form]
        # Muon has one form, so the choice is for the AdamW beside it.
        self._options = dict(options) if self._factory is _MUON else self._form | dict(options)
        try:
            inspect.signature(self._factory).bind([], **self._options)
        except TypeError as error:
            raise SpecError(f"the optimizer does not take these options: {error}") from None

    def build(self, model: nn.Module, updated: Updated) -> list[Optimizer]:
        """The optimizers that share the parameters among them. What they are goes into the trace's assumptions."""
        if self._factory is _MUON:
            return self._muon_and_adamw(model, updated)
        if self._factory is torch.optim.SparseAdam:
            _require_sparse_gradients(model, updated)
        parameters: list[Any] = [tensor for _, tensor in updated]
        if self._like_trainer and getattr(self._factory, "func", None) is BitsAndBytesOptimizer:
            embeddings, others = _split(updated, _weights_of(model, nn.Embedding))
            parameters = [{"params": others}, {"params": embeddings, "optim_bits": 32}]
        optimizer = self._factory(parameters, **self._options)
        current().memory.assume(f"The optimizer is {_describe(optimizer)}.")
        return [optimizer]

    def _muon_and_adamw(self, model: nn.Module, updated: Updated) -> list[Optimizer]:
        matrices = {id(parameter) for parameter in model.parameters() if parameter.ndim == 2}
        hidden, others = _split(updated, matrices - _weights_of(model, _EMBEDDINGS) - _weights_of_head(model))
        optimizers: list[Optimizer] = []
        if hidden:
            optimizers.append(self._factory(hidden, **self._options))
            current().memory.assume(f"Muon updates {len(hidden)} of the weights: matrices but embeddings and the head.")
        if others:
            form: dict[str, Any] = self._form
            optimizers.append(torch.optim.AdamW(others, **form))
            current().memory.assume(f"The optimizer of what Muon does not take is {_describe(optimizers[-1])}.")
        return optimizers


def _split(updated: Updated, chosen: set[int]) -> tuple[list[Tensor], list[Tensor]]:
    """The updated tensors of the parameters whose `id` is among `chosen`, and those of the others."""
    return (
        [tensor for parameter, tensor in updated if id(parameter) in chosen],
        [tensor for parameter, tensor in updated if id(parameter) not in chosen],
    )


def _weights_of(model: nn.Module, classes: type | tuple[type, ...]) -> set[int]:
    """The `id` of each parameter of the layers of these classes."""
    layers = [module for module in model.modules() if isinstance(module, classes)]
    return {id(parameter) for layer in layers for parameter in layer.parameters(recurse=False)}


def _weights_of_head(model: Any) -> set[int]:
    """The `id` of each parameter of a language model's output layer, or else of the last of several linear layers."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    linear_layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    if head is None and len(linear_layers) > 1:
        head = linear_layers[-1]
    return set() if head is None else set(map(id, head.parameters()))


def _require_sparse_gradients(model: nn.Module, updated: Updated) -> None:
    sparse = {id(module.weight) for module in model.modules() if isinstance(module, _EMBEDDINGS) and module.sparse}
    if any(id(parameter) not in sparse for parameter, _ in updated):
        raise SpecError("SparseAdam trains only embeddings with sparse=True; choose adam, or freeze the other weights")


def _describe(optimizer: Optimizer) -> str:
    """The optimizer's name and form, such as `AdamW, in its fused form`."""
    settings, name = optimizer.defaults, type(optimizer).__name__
    if "foreach" not in settings:
        return name
    is_on_gpu = all(parameter.is_cuda for parameter in optimizer.param_groups[0]["params"])
    # Left to itself, PyTorch takes the foreach form on a GPU for all but Adafactor.
    is_foreach = is_on_gpu and name != "Adafactor" if settings["foreach"] is None else settings["foreach"]
    form = "foreach" if is_foreach else "loop"
    return f"{name}, in its {'fused' if settings.get('fused') else form} form"
