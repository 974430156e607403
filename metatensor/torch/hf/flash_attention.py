"""transformers' `flash_attention_2` and `flash_attention_3`, and the hub's builds of them, without their packages.

transformers' own code around the two functions runs as ever: it makes no matrix of masks, and takes padding out.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from ... import transformers_private
from ...runtime.patching import Patch
from ...symbolic import UndecidedError
from ..kernels.stand_ins import flash_attn, flash_attn_3
from ..kernels.stand_ins.hub import flash_version

LIBRARY = "transformers.modeling_utils"
NAMES = ("flash_attention_2", "flash_attention_3")
_UTILITIES = "transformers.modeling_flash_attention_utils"


def patches() -> list[Patch]:
    """Patch the check that the package is installed, and its import."""
    model_class = sys.modules[LIBRARY].PreTrainedModel
    if transformers_private.is_before(4, 54):
        return [Patch(model_class, transformers_private.ENABLE_FLASH, _refuse)]
    check = Patch(model_class, transformers_private.CHECK_ATTENTION, _accept)
    if transformers_private.is_before(4, 56):
        return [check]
    return [check, Patch(sys.modules[_UTILITIES], "lazy_import_flash_attention", _functions)]


def _refuse(*_: object, **__: object) -> None:
    version = transformers_private.version()
    raise UndecidedError(
        f"flash attention is modelled from transformers 4.56 on, and this is {version}; sdpa is modelled"
    )


def _accept(
    original: Callable[..., str], model: Any, attn_implementation: str | None, *args: Any, **kwargs: Any
) -> str:
    version = flash_version(attn_implementation or "")
    if version is None or not getattr(model, transformers_private.SUPPORTS_FLASH):
        return original(model, attn_implementation, *args, **kwargs)
    if transformers_private.is_before(4, 56):
        _refuse()
    # transformers turns to the first kernel that a model can use.
    usable = getattr(model, transformers_private.USABLE_FLASH_KERNELS, None) or NAMES
    versions = [modelled for name in usable if (modelled := flash_version(name))]
    if not versions:
        raise UndecidedError(f"{type(model).__name__} takes only {', '.join(usable)}, which is not modelled")
    return f"flash_attention_{version if version in versions else versions[0]}"


def _functions(original: Callable[..., Any], implementation: str | None, *args: Any, **kwargs: Any) -> Any:
    """What transformers imports: the kernels, its helpers for padding, and what translates its keywords."""
    # Older models name no implementation, and mean the one that was imported last.
    if implementation not in (*NAMES, None):
        return original(implementation, *args, **kwargs)
    library = sys.modules[_UTILITIES]
    package = (flash_attn_3 if implementation == NAMES[1] else flash_attn).EXPORTS
    kernels = package["flash_attn_func"], package["flash_attn_varlen_func"]
    padding = getattr(library, transformers_private.PAD), getattr(library, transformers_private.UNPAD)
    keywords = getattr(library, transformers_private.TRANSLATE_KEYWORDS)(kernels[1])
    if hasattr(library, transformers_private.CACHED_FLASH_KERNEL):
        return (*kernels, None, *padding), (keywords, dict)
    return (*kernels, *padding), keywords
