"""A UNet, transformer or VAE of diffusers with fake weights, as `from_pretrained` would build it."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

import diffusers

from ...torch import fake_mode
from ..model import HubOptions, Target, TargetError
from .diffusers_inputs import default_inputs
from .dtypes import build_diffusers_model, convert_as_loaded, float_dtype
from .files import Repository, Settings
from .overrides import parse_overrides, unknown_key


def diffusers_target(repository: Repository, settings: Settings, options: HubOptions) -> Target:
    """The model of the repository's settings, without its quantisation."""
    if options.attention not in (None, "sdpa"):
        raise TargetError(f"--attention {options.attention} is not modelled for diffusers, whose models use sdpa")
    diffusers.utils.logging.set_verbosity_error()
    model_class = getattr(diffusers, str(settings["_class_name"]), None)
    if not (inspect.isclass(model_class) and issubclass(model_class, diffusers.ModelMixin)):
        raise TargetError(f"{settings['_class_name']} in {repository.config_path} is no model that diffusers has")
    settings = settings | _changes(model_class, options.config)
    # Keys in this list would get their defaults back, whatever --config says.
    settings.pop("_use_default_values", None)
    quantization = settings.pop("quantization_config", None)
    if not isinstance(quantization, dict | None):
        raise TargetError(f"the config's quantization_config must be an object, not {quantization!r}")
    dtype = float_dtype(options.dtype or "float32", "--dtype")
    assumptions = [] if options.dtype else ["The dtype is float32, as diffusers loads by default; --dtype changes it."]
    try:
        with fake_mode():
            model = build_diffusers_model(model_class, settings, dtype)
            assumptions += convert_as_loaded(model, dtype)
    except Exception as error:
        raise TargetError(
            f"cannot build the model of {repository.config_path}: {type(error).__name__}: {error}"
        ) from error
    inputs, examples, stated = default_inputs(model, dtype, options.has_inputs)
    return Target(model, inputs, examples, assumptions + stated, quantization, has_asked_dtype=True)


def _changes(model_class: type, texts: Sequence[str]) -> Settings:
    known = [*inspect.signature(model_class).parameters, "quantization_config"]
    changes = {}
    for key, value in parse_overrides(texts).items():
        if len(key) > 1 or key[0] not in known:
            raise unknown_key(key, known)
        changes[key[0]] = value
    return changes
