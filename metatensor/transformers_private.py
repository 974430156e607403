"""Every private name of transformers' that this package uses, with the releases that have it.

No other module spells them, and `tests/test_transformers_private.py` looks for each in the installed release. This
module does not import transformers, which takes seconds.
"""

from __future__ import annotations

import sys
from typing import NamedTuple

Release = tuple[int, int]
OLDEST: Release = 4, 50


class PrivateName(NamedTuple):
    """A name in one of transformers' modules. The releases from `since` up to `before` have it, and others may."""

    module: str
    name: str
    since: Release
    before: Release | None


NAMES: list[PrivateName] = []


def _declare(module: str, name: str, since: Release = OLDEST, before: Release | None = None) -> str:
    NAMES.append(PrivateName(f"transformers.{module}", name, since, before))
    return name


def version() -> str:
    """Return the version of transformers, which must have been imported."""
    return str(sys.modules["transformers"].__version__)


def release_of(version: str) -> Release:
    """Return the major and minor number of a version such as `4.57.0.dev0`."""
    major, minor, *_ = version.split(".")
    return int(major), int(minor)


def is_before(major: int, minor: int) -> bool:
    """Whether transformers was imported, and is older than this release."""
    return "transformers" in sys.modules and release_of(version()) < (major, minor)


# ---- Configs: their choices of kernels

ATTENTION = _declare("configuration_utils", "_attn_implementation")
EXPERTS = _declare("configuration_utils", "_experts_implementation", since=(5, 0))

# ---- Building a model

FROM_CONFIG = _declare("modeling_utils", "_from_config")
# An automatic class's table from config classes to model classes.
MODEL_MAPPING = _declare("models.auto.auto_factory", "_model_mapping")
# The modules that stay in float32 when the rest is float16, and those that do so beside bfloat16 too.
FLOAT32_MODULES = _declare("modeling_utils", "_keep_in_fp32_modules")
STRICT_FLOAT32_MODULES = _declare("modeling_utils", "_keep_in_fp32_modules_strict", since=(4, 53))
# How a model is split over ranks.
TENSOR_PLAN = _declare("modeling_utils", "_tp_plan")
EXPERT_PLAN = _declare("distributed.mixin", "_ep_plan", since=(5, 27))
# Marks a layer of experts of which a rank holds whole ones.
IS_EXPERT_PARALLEL = _declare("integrations.moe", "_is_expert_parallel", since=(5, 27))
# What Trainer asks of Liger for `use_liger_kernel`.
APPLY_LIGER = _declare("integrations.liger", "_apply_liger_kernel_to_instance", since=(5, 27))

# ---- The steps of `from_pretrained`

FIND_CHECKPOINT = _declare("modeling_utils", "_get_resolved_checkpoint_files")
CHOOSE_TORCH_DTYPE = _declare("modeling_utils", "_get_torch_dtype", before=(4, 56))
CHOOSE_DTYPE = _declare("modeling_utils", "_get_dtype", since=(4, 56))
CHOOSE_DEVICES = _declare("modeling_utils", "_get_device_map")
LOAD_WEIGHTS = _declare("modeling_utils", "_load_pretrained_model")
# Marks a tensor that needs no initialisation.
IS_INITIALIZED = _declare("modeling_utils", "_is_hf_initialized")
# The renamings and merges that saving undoes.
WEIGHT_CONVERSIONS = _declare("core_model_loading", "_weight_conversions", since=(5, 0))

# ---- Kernels

# The checks that flash-attn is installed.
ENABLE_FLASH = _declare("modeling_utils", "_check_and_enable_flash_attn_2", before=(4, 54))
CHECK_ATTENTION = _declare("modeling_utils", "_check_and_adjust_attn_implementation", since=(4, 54))
SUPPORTS_FLASH = _declare("modeling_utils", "_supports_flash_attn", since=(4, 54))
USABLE_FLASH_KERNELS = _declare("modeling_utils", "_compatible_flash_implementations", since=(5, 3))
_FLASH = "modeling_flash_attention_utils"
PAD, UNPAD = _declare(_FLASH, "_pad_input", since=(4, 56)), _declare(_FLASH, "_unpad_input", since=(4, 56))
# Makes the function that translates transformers' keywords for a kernel.
TRANSLATE_KEYWORDS = _declare(_FLASH, "_lazy_define_process_function", since=(4, 56))
CACHED_FLASH_KERNEL = _declare(_FLASH, "_flash_with_kvcache_fn", since=(5, 4))
# For each type of device, the function that gives its bandwidth and whether it has grouped products.
DEVICE_STRATEGIES = _declare("integrations.moe", "_DEVICE_STRATEGIES", since=(5, 27))
