"""`from_pretrained` and its kin without weights: nothing large is downloaded or read."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError
from typing import Any

import torch

from ...runtime.patching import replace
from ...symbolic import UndecidedError
from ...tracing.dispatch import current
from ...workloads.adapters import use_quantized_lora
from ...workloads.hub.dtypes import build_diffusers_model, convert_as_loaded
from ..hooks import when_imported
from . import transformers
from .checkpoints import AbsentWeights

_Function = Callable[..., Any]
_QUANTIZATION = "transformers.utils.quantization_config"


def install(warn: Callable[[str], None]) -> None:
    """Replace each library's loading as soon as the script imports it."""
    when_imported("transformers.modeling_utils", partial(transformers.install, warn))
    when_imported(_QUANTIZATION, lambda module: replace(module.BitsAndBytesConfig, "post_init", _check_fields))
    when_imported("transformers.generation.stopping_criteria", _generate_to_the_end)
    when_imported("diffusers.models.modeling_utils", _install_diffusers)
    when_imported("peft.tuners.tuners_utils", lambda module: replace(module.BaseTuner, "inject_adapter", _inject))
    replace(torch.hub, "load_state_dict_from_url", _weights_at_url)
    replace(torch.nn.Module, "load_state_dict", _load_state_dict)


def _check_fields(original: _Function, config: Any) -> None:
    """Check a quantisation config. transformers 4 ends by looking for bitsandbytes, which our layers do not need."""
    with suppress(PackageNotFoundError):
        original(config)


def _inject(original: _Function, tuner: object, model: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
    original(tuner, model, *args, **kwargs)
    use_quantized_lora(model)


def _generate_to_the_end(module: Any) -> None:
    def never(original: _Function, criteria: object, input_ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        current().memory.assume("generate writes its longest output.")
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    replace(module.EosTokenCriteria, "__call__", never)


def _install_diffusers(module: Any) -> None:
    def from_pretrained(original: _Function, cls: Any, pretrained_model_name_or_path: Any, **options: Any) -> Any:
        if options.get("quantization_config") is not None:
            raise UndecidedError("the quantisation of diffusers' models is not modelled")
        downloading = ("cache_dir", "subfolder", "revision", "token", "local_files_only", "proxies")
        config = cls.load_config(
            pretrained_model_name_or_path, **{name: options.pop(name) for name in downloading if name in options}
        )
        dtype = options.pop("torch_dtype", None) or options.pop("dtype", None)
        dtype = dtype if isinstance(dtype, torch.dtype) else torch.float32
        model = build_diffusers_model(cls, config, dtype, **options)
        model.register_to_config(_name_or_path=pretrained_model_name_or_path)
        convert_as_loaded(model, dtype)
        current().memory.assume(transformers.NOT_LOADED)
        is_on_card = options.get("device_map") not in (None, "cpu") and torch.cuda.is_available()
        return model.cuda() if is_on_card else model

    replace(module.ModelMixin, "from_pretrained", from_pretrained)


def _weights_at_url(original: _Function, url: str, model_dir: str | None = None, *args: Any, **options: Any) -> Any:
    name = options.get("file_name") or os.path.basename(url.partition("?")[0])
    if os.path.exists(os.path.join(model_dir or os.path.join(torch.hub.get_dir(), "checkpoints"), name)):
        return original(url, model_dir, *args, **options)
    current().memory.assume(transformers.NOT_LOADED)
    return AbsentWeights()


def _load_state_dict(original: _Function, model: torch.nn.Module, state_dict: Any, *args: Any, **options: Any) -> Any:
    return original(
        model, model.state_dict() if isinstance(state_dict, AbsentWeights) else state_dict, *args, **options
    )
