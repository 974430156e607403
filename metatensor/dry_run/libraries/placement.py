"""What transformers' quantizers do for a `device_map`, since our packed layers take the place of theirs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ...symbolic import UndecidedError

# The share of each device that bitsandbytes' quantizers leave to the weights.
_BITSANDBYTES_SHARE = 0.9
# The methods that quantise only on a GPU, though they load a quantised checkpoint anywhere.
_QUANTIZE_ON_GPU = ("fp8", "fbgemm_fp8")
# In transformers 4, the quantizer chooses the dtype if the script does not. The other methods take float16.
_DEFAULT_DTYPES = {"fp8": torch.float32, "fbgemm_fp8": torch.bfloat16, "mxfp4": torch.bfloat16}


class Placement:
    """Has the methods of an `HfQuantizer` that the inference of a device map calls, under their names there."""

    def __init__(self, config: Any, is_prequantized: bool) -> None:
        settings: Mapping[str, Any] = config if isinstance(config, dict) else config.to_dict()
        self.settings, self._is_prequantized = settings, is_prequantized
        self.default_dtype = _DEFAULT_DTYPES.get(settings.get("quant_method", ""), torch.float16)
        flags = "load_in_4bit", "_load_in_4bit", "load_in_8bit", "_load_in_8bit"
        self._is_bitsandbytes = any(map(settings.get, flags))

    def param_element_size(self, model: torch.nn.Module, name: str, tensor: torch.Tensor) -> int:
        """bitsandbytes' scales are no parameters, so they do not count."""
        owner, _, attribute = name.rpartition(".")
        is_scale = attribute.startswith("weight_") and attribute != "weight_packed"
        if self._is_bitsandbytes and is_scale and hasattr(model.get_submodule(owner), "packings"):
            return 0
        return tensor.element_size()

    def get_special_dtypes_update(self, model: torch.nn.Module, dtype: torch.dtype) -> dict[str, torch.dtype]:
        """transformers 4 sizes each weight by a dtype. Ours are packed already, so that is their own."""
        return {name: parameter.dtype for name, parameter in model.named_parameters()}

    def adjust_target_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def adjust_max_memory(self, max_memory: dict[Any, int]) -> dict[Any, float]:
        share = _BITSANDBYTES_SHARE if self._is_bitsandbytes else 1
        return {device: nbytes * share for device, nbytes in max_memory.items()}

    def validate_environment(self, device_map: object) -> None:
        """Raise where the real quantizer refuses to leave modules off the card."""
        if not isinstance(device_map, dict):
            return
        left_off = [name for name, device in device_map.items() if device in ("cpu", "disk")]
        if not left_off or set(device_map.values()) == {"cpu"}:
            return
        if self._is_bitsandbytes and self.settings.get("llm_int8_enable_fp32_cpu_offload"):
            raise UndecidedError("bitsandbytes with some modules offloaded to the host is not modelled")
        method = self.settings.get("quant_method")
        if self._is_bitsandbytes or (method in _QUANTIZE_ON_GPU and not self._is_prequantized):
            raise ValueError(
                f"the quantised model does not fit the card: the device map leaves {len(left_off)} of its modules on "
                f"the host or the disk, from {left_off[0]} on, and transformers refuses to load it so"
            )
