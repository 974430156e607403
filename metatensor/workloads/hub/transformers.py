"""A transformers model with fake weights, as `from_pretrained` would build it."""

from __future__ import annotations

import importlib
from typing import Any

import transformers

from ...symbolic import UndecidedError
from ...torch import fake_mode
from ...torch.hf import flash_attention
from ...transformers_private import ATTENTION, FROM_CONFIG, MODEL_MAPPING
from ..model import HubOptions, Target, TargetError
from . import config as hub_config
from .config import Config
from .dtypes import as_served, convert_as_loaded
from .files import Repository, Settings
from .inputs import default_inputs, omissions
from .overrides import overridden

_HEADS = (
    "AutoModelForImageTextToText",
    "AutoModelForCausalLM",
    "AutoModelForSeq2SeqLM",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForMaskedLM",
    "AutoModelForImageClassification",
    "AutoModel",
)
_ATTENTION_KERNELS = ("sdpa", "eager", *flash_attention.NAMES)


def transformers_target(repository: Repository, settings: Settings, options: HubOptions) -> Target:
    """The model of the repository's settings, without its quantisation."""
    transformers.logging.set_verbosity_error()
    # What stands in for its kernels is put in place only if it is loaded before the model is built.
    importlib.import_module(flash_attention.LIBRARY)
    config = hub_config.read_config(repository, settings, options.trust_remote_code)
    config, followed = overridden(config, options.config) if options.config else (config, [])
    quantization = hub_config.take_quantization(config) or hub_config.quantization_beside(repository)
    dtype, assumptions = hub_config.choose_dtype(config, repository, options.dtype)
    if options.is_served and not options.dtype:
        dtype, assumptions = as_served(dtype, assumptions)
    for part in hub_config.configs_in(config):
        setattr(part, hub_config.DTYPE, dtype)
    _choose_attention(config, options.attention)
    try:
        with fake_mode():
            model = _build(config, options.trust_remote_code, {hub_config.DTYPE: dtype}).eval()
            assumptions += convert_as_loaded(model, dtype)
    except UndecidedError:
        raise
    except Exception as error:
        raise TargetError(
            f"cannot build the model of {repository.config_path}: {type(error).__name__}: {error}"
        ) from error
    assumptions += [*followed, *_class_taken(model), *([] if options.attention else _attention_taken(model))]
    inputs, examples = default_inputs(model)
    limits = hub_config.position_limits(config)
    return Target(model, inputs, examples, assumptions, quantization, limits, omissions(model), has_asked_dtype=True)


def _choose_attention(config: Config, asked: str | None) -> None:
    """Other kernels are refused before transformers sees their names, since it would fetch some from the Hub."""
    choices = ", ".join(_ATTENTION_KERNELS)
    if asked:
        if asked not in _ATTENTION_KERNELS:
            raise TargetError(f"--attention {asked} is not modelled; choose one of {choices}")
        setattr(config, ATTENTION, asked)
    for part in hub_config.configs_in(config):
        if (named := getattr(part, ATTENTION)) not in (None, *_ATTENTION_KERNELS):
            raise TargetError(f"the config's attention {named} is not modelled; give --attention one of {choices}")


def _attention_taken(model: Any) -> list[str]:
    if not any("Attention" in type(each).__name__ for each in model.modules()):
        return []
    kernel = getattr(model.config.get_text_config(), ATTENTION) or getattr(model.config, ATTENTION)
    return [f"The attention implementation is {kernel}, as from_pretrained picks; --attention changes it."]


def _class_taken(model: Any) -> list[str]:
    built, named = type(model).__name__, model.config.architectures or []
    if built in named:
        return []
    cause = f"transformers has no {named[0]}" if named else "The config names no architecture"
    return [f"{cause}, so {built} is built; --config architectures=NAME changes it."]


def _has_head(config: Config, auto_class: str) -> bool:
    return type(config) in getattr(getattr(transformers, auto_class), MODEL_MAPPING)


def _build(config: Config, trust_remote_code: bool, options: dict[str, Any]) -> Any:
    remote = getattr(config, "auto_map", {}) if trust_remote_code else {}
    for name in [] if remote else config.architectures or []:
        named: Any = getattr(transformers, name, None)
        if hasattr(named, FROM_CONFIG):
            return getattr(named, FROM_CONFIG)(config, **options)
    # An encoder such as BERT has a causal head too, but is not usually meant with it.
    is_encoder = _has_head(config, "AutoModelForMaskedLM") and not getattr(config, "is_decoder", False)
    is_causal = not (is_encoder or getattr(config, "is_encoder_decoder", False))
    heads = [name for name in _HEADS if is_causal or name != "AutoModelForCausalLM"]
    head = next((name for name in heads if name in remote or _has_head(config, name)), "AutoModel")
    return getattr(transformers, head).from_config(config, trust_remote_code=trust_remote_code, **options)
