"""A transformers config, and what it says of dtypes, quantisation and positions."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from ... import transformers_private
from ...symbolic import UndecidedError
from ..model import TargetError
from .dtypes import float_dtype
from .files import Repository, Settings, reason

# transformers has no types that a checker can follow.
Config = Any
# The name of a config's dtype, and of the keyword for it.
DTYPE = "torch_dtype" if transformers_private.is_before(4, 56) else "dtype"


def read_config(repository: Repository, settings: Settings, trust_remote_code: bool) -> Config:
    """The config that `AutoConfig` makes of the repository's settings."""
    try:
        kind = settings.get("model_type")
        if kind == "mistral" and "layer_types" in settings and "ministral" in transformers.CONFIG_MAPPING:
            kind = "ministral"
            settings = settings | {"model_type": kind}
        if kind in transformers.CONFIG_MAPPING and not (trust_remote_code and "auto_map" in settings):
            return transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(settings))
        path = Path(repository.name, repository.subfolder, repository.config_name)
        if repository.is_local:
            source = path.parent if path.name == "config.json" else path
            return transformers.AutoConfig.from_pretrained(str(source), trust_remote_code=trust_remote_code)
        return transformers.AutoConfig.from_pretrained(
            repository.name,
            subfolder=repository.subfolder,
            revision=repository.revision,
            trust_remote_code=trust_remote_code,
        )
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise TargetError(
                f"{repository} needs code from its own repository; read it, then pass --trust-remote-code"
            ) from error
        if _is_from_later_release(settings):
            raise UndecidedError(
                f"transformers {transformers.__version__} cannot read the config of {repository}, which "
                f"{settings['transformers_version']} wrote: {reason(error)}"
            ) from error
        raise TargetError(f"cannot read the config of {repository.config_path!r}: {reason(error)}") from error


def _is_from_later_release(settings: Settings) -> bool:
    try:
        return transformers_private.is_before(*transformers_private.release_of(str(settings["transformers_version"])))
    except (KeyError, ValueError):
        return False


def configs_in(config: Config) -> Iterator[Config]:
    """The config and all its sub-configs."""
    yield config
    for each in vars(config).values():
        if isinstance(each, transformers.PretrainedConfig):
            yield from configs_in(each)


def choose_dtype(config: Config, repository: Repository, asked: str | None) -> tuple[torch.dtype, list[str]]:
    """The dtype in which `from_pretrained` builds every part, and what was assumed for it."""
    if asked:
        return float_dtype(asked, "--dtype"), []
    in_parts = [_dtype_in(part) for part in (config.get_text_config(), *configs_in(config))]
    if named := _dtype_in(config):
        origin = "the config"
    elif named := repository.dtype_of_weights():
        origin = "the checkpoint"
    elif named := next(filter(None, in_parts), None):
        origin = "a sub-config"
    else:
        return torch.float32, ["The config names no dtype, so float32 is taken; --dtype changes it."]
    dtype = float_dtype(named, origin)
    return dtype, [f"The dtype {str(dtype).removeprefix('torch.')} comes from {origin}; --dtype changes it."]


def _dtype_in(config: Config) -> object:
    """An early release keeps the `dtype` of a later one's file as a field that it does not know."""
    return getattr(config, DTYPE, None) or getattr(config, "dtype", None)


def quantization_beside(repository: Repository) -> Settings | None:
    """The `quantization_config` of a checkpoint whose tool wrote that to a file of its own."""
    if settings := repository.read("quantize_config.json"):
        return {"quant_method": "gptq"} | settings
    if (settings := repository.read("quant_config.json")) and "w_bit" in settings:
        return {"quant_method": "awq", "bits": settings["w_bit"], "group_size": settings.get("q_group_size")} | settings
    if settings := repository.read("hf_quant_config.json"):
        inner = settings.get("quantization")
        return {"quant_method": "modelopt"} | (inner if isinstance(inner, dict) else settings)
    return None


def take_quantization(config: Config) -> Settings | None:
    """Removes `quantization_config` from the config and its sub-configs, and returns the outermost."""
    # Checkpoints of compressed-tensors once used the second name.
    found = [
        each.__dict__.pop(key, None)
        for each in configs_in(config)
        for key in ("quantization_config", "compression_config")
    ]
    settings = next(filter(None, found), None)
    if settings is not None and not isinstance(settings, Mapping):
        raise TargetError(f"the config's quantization_config must be an object, not {settings!r}")
    return None if settings is None else dict(settings)


def position_limits(config: Config) -> dict[str, int]:
    """The most positions that the config allows for the default inputs' sizes `seq` and `target`."""
    general = ("max_position_embeddings", "max_seq_len", "max_sequence_length", "max_target_positions")
    if not getattr(config, "is_encoder_decoder", False):
        limits = {"seq": _limit(config.get_text_config(), general)}
    else:
        encoder, decoder = getattr(config, "encoder", None) or config, getattr(config, "decoder", None) or config
        limits = {
            "seq": _limit(encoder.get_text_config(), ("max_encoder_position_embeddings", *general[:-1])),
            "target": _limit(decoder, ("max_decoder_position_embeddings", *general)),
        }
    return {name: limit for name, limit in limits.items() if limit}


def _limit(config: Config, keys: tuple[str, ...]) -> int | None:
    values = [getattr(config, key, None) for key in keys]
    positions = next((each for each in values if isinstance(each, int) and each > 0), None)
    rope = getattr(config, "rope_parameters", None) or vars(config).get("rope_scaling")
    if positions is None or not isinstance(rope, dict):
        return positions
    # Each type of layer may have its own scaling.
    scalings = [each for each in rope.values() if isinstance(each, dict)] or [rope]
    return min(_scaled(positions, each) for each in scalings)


def _scaled(positions: int, rope: Settings) -> int:
    """Llama 3's and LongRoPE's configs hold the length after scaling. The others may hold that before it."""
    if rope.get("rope_type", rope.get("type")) not in ("linear", "dynamic", "yarn"):
        return positions
    original = rope.get("original_max_position_embeddings") or positions
    return max(positions, int(original * (rope.get("factor") or 1)))
