"""`hf:` targets: a model of transformers or diffusers, built from its config alone."""

from __future__ import annotations

import importlib
from dataclasses import replace

from ...symbolic import UndecidedError
from ..build_limits import require_buildable
from ..model import HubOptions, Target, TargetError
from .files import ADAPTER_CONFIG, PIPELINE_INDEX, Repository, Settings

_DENOISERS = ("transformer", "unet")


def hub_target(source: str, options: HubOptions) -> Target:
    """The model of an ID on the Hub, a folder or a config.json, with fake weights."""
    _require("hf", "torch", "transformers")
    repository = Repository.named(source, options.revision)
    settings = repository.read(repository.config_name)
    if repository.config_name in ("config.json", ADAPTER_CONFIG) and (adapter := repository.read(ADAPTER_CONFIG)):
        return _adapted(repository, adapter, options)
    if settings is None or repository.config_name == PIPELINE_INDEX:
        if repository.config_name in ("config.json", PIPELINE_INDEX) and (index := repository.read(PIPELINE_INDEX)):
            return _denoiser(repository, index, options)
        _refuse_gguf(repository)
        raise TargetError(f"cannot read the config of {source!r}: there is no file {repository.config_path}")
    return _model(repository, settings, options)


def _adapted(repository: Repository, adapter: Settings, options: HubOptions) -> Target:
    """The base model of a peft adapter. As for `AutoModel`, a local folder with a config of its own is the base."""
    base = replace(repository, config_name="config.json")
    if not repository.is_local or base.read(base.config_name) is None:
        name = adapter.get("base_model_name_or_path")
        if not isinstance(name, str) or not name:
            raise TargetError(f"{repository} is an adapter, and its {ADAPTER_CONFIG} names no base model")
        base = Repository.named(name, None)
    settings = base.read(base.config_name)
    if settings is None:
        raise TargetError(f"{repository} is an adapter for {base}, and there is no file {base.config_path}")
    target = _model(base, settings, options)
    return replace(target, adapter=adapter, assumptions=[f"The adapter's base model is {base}.", *target.assumptions])


def _refuse_gguf(repository: Repository) -> None:
    if repository.holds_gguf():
        raise UndecidedError(
            f"{repository} holds GGUF files, which are not modelled, and no config gives their sizes; "
            "name the model that they were made from, with --quantize for packed weights"
        )


def _has_sizes(settings: object) -> bool:
    """Whether a config holds any whole number."""
    if isinstance(settings, dict | list):
        return any(map(_has_sizes, settings.values() if isinstance(settings, dict) else settings))
    return type(settings) is int


def _model(repository: Repository, settings: Settings, options: HubOptions) -> Target:
    require_buildable(settings)
    if _has_sizes(settings):
        return _built(repository, settings, options)
    _refuse_gguf(repository)
    target = _built(repository, settings, options)
    sentence = "The config gives no sizes, so the library's defaults are taken; a checkpoint may have others."
    return replace(target, assumptions=[sentence, *target.assumptions])


def _built(repository: Repository, settings: Settings, options: HubOptions) -> Target:
    if "_class_name" in settings and "model_type" not in settings:
        _require("diffusers", "diffusers")
        from .diffusers import diffusers_target

        return diffusers_target(repository, settings, options)
    from .transformers import transformers_target

    return transformers_target(repository, settings, options)


def _denoiser(pipeline: Repository, index: Settings, options: HubOptions) -> Target:
    """A pipeline of diffusers has a subfolder for each of its parts."""
    name = next((each for each in _DENOISERS if each in index), None)
    settings = pipeline.below(name).read("config.json") if name else None
    if name is None or settings is None:
        parts = [key for key, value in index.items() if isinstance(value, list) and all(value)]
        raise TargetError(f"{pipeline} is a pipeline; name one of its parts as hf:{pipeline}/PART: {', '.join(parts)}")
    target = _model(pipeline.below(name), settings, options)
    sentence = f"Of the pipeline only the {name} is counted; hf:{pipeline}/PART names another part, such as vae."
    return replace(target, assumptions=[sentence, *target.assumptions])


def _require(extra: str, *libraries: str) -> None:
    try:
        for each in libraries:
            importlib.import_module(each)
    except ImportError as error:
        raise TargetError(f"hf: targets need {error.name}; install this package with its [{extra}] extra") from error
