"""transformers' `from_pretrained` without weights. The library does the rest, from the choice of dtype to tying."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch

from ... import transformers_private as private
from ...runtime.patching import answer_with, replace
from ...symbolic import UndecidedError
from ...torch.module_copies import weight_tables
from ...tracing.dispatch import current
from ...workloads.hub.dtypes import convert_as_loaded
from ...workloads.hub.files import Repository
from ...workloads.quantization import quantize
from ..network.weights import WEIGHT_SUFFIXES
from ..tensors.blank import blank_tensor
from .deepspeed.loading import is_sharded, load_sharded
from .placement import Placement

_Function = Callable[..., Any]
NOT_LOADED = "Pretrained weights were not loaded: each model is built from its config."
# What the model that is being loaded asks for. Our own layers stand in for the quantisation libraries'.
_quantization: ContextVar[Placement | None] = ContextVar("quantization", default=None)


def install(warn: Callable[[str], None], module: Any) -> None:
    """Replace the steps of loading in `transformers.modeling_utils`."""
    replace(module, private.FIND_CHECKPOINT, lambda original, *args, **options: _no_files(warn, *args, **options))
    replace(module, private.CHOOSE_DEVICES, _device_map)
    if not private.is_before(5, 0):
        replace(module, "get_hf_quantizer", _no_quantizer)
        replace(module.PreTrainedModel, private.LOAD_WEIGHTS, _load)
        return
    quantizers = importlib.import_module("transformers.quantizers").AutoHfQuantizer
    answer_with(quantizers, "supports_quant_method", True)
    replace(quantizers, "merge_quantization_configs", lambda original, cls, own, asked: own)
    replace(quantizers, "from_config", _no_quantizer_4)
    replace(module, private.CHOOSE_TORCH_DTYPE if private.is_before(4, 56) else private.CHOOSE_DTYPE, _dtype_4)
    replace(module.PreTrainedModel, private.LOAD_WEIGHTS, _load_4)
    if private.is_before(4, 51):
        replace(module.PreTrainedModel, "get_init_context", _init_context_4_50)


def _no_files(warn: Callable[[str], None], pretrained_model_name_or_path: Any, **options: Any) -> Any:
    """Return no checkpoint files, and the metadata in which transformers looks for a dtype if the config names none."""
    name, dtype = str(pretrained_model_name_or_path), None
    if options.get("gguf_file"):
        raise UndecidedError("a model that is loaded from a GGUF file is not modelled")
    if torch.cuda.is_available() and importlib.util.find_spec("kernels"):
        current().memory.assume("Kernels from the Hub are switched off, so the model runs on PyTorch's own.")
    if pretrained_model_name_or_path is None:
        return None, None
    if os.path.isdir(name):
        subfolder = (options.get("download_kwargs") or options).get("subfolder") or ""
        dtype = Repository(name, is_local=True, subfolder=subfolder).dtype_of_weights()
        if not any(file.suffix in WEIGHT_SUFFIXES for file in Path(name, subfolder).iterdir()):
            warn(f"{name} has no file of weights, which a real run needs.")
    return [], {"dtype": getattr(torch, dtype or "float32")}


def _no_quantizer(original: _Function, config: Any, asked: Any, device_map: Any, *_: Any, **__: Any) -> Any:
    own = getattr(config, "quantization_config", None)
    settings = own or asked
    _quantization.set(None if settings is None else Placement(settings, bool(own)))
    return None, config, _default_devices(device_map)


def _default_devices(device_map: Any) -> Any:
    """Check the script's device map as a quantizer would. Without one, a quantised model goes to the card."""
    if (placement := _quantization.get()) is None:
        return device_map
    placement.validate_environment(device_map)
    return {"": torch.device("cuda", 0)} if device_map is None and torch.cuda.is_available() else device_map


def _device_map(original: _Function, model: Any, device_map: Any, max_memory: Any, quantizer: Any, *more: Any) -> Any:
    """Pack a quantised model first, so that it is placed by its packed size."""
    placement, device_map = _quantization.get(), _default_devices(device_map)
    _quantize(model)
    return original(model, device_map, max_memory, placement, *more)


def _quantize(model: Any) -> None:
    if (placement := _quantization.get()) is not None:
        _quantization.set(None)
        quantized = quantize(model, placement.settings, on_gpu=torch.cuda.is_available(), in_transformers=True)
        for sentence in quantized.assumptions:
            current().memory.assume(sentence)


def _load(original: _Function, *args: Any) -> Any:
    # In 5.0 it is a class method.
    model, _, files, config = args[isinstance(args[0], type) :][:4]
    if files != []:
        # An adapter, or weights that the script has at hand.
        return original(*args)
    # A tied weight is missing from a checkpoint, and is tied once the rest is there.
    tied = getattr(model, "all_tied_weights_keys", {})
    _materialize(model, config.dtype, config.device_map, tied)
    kind = importlib.import_module("transformers.modeling_utils").LoadStateDictInfo
    fields: dict[str, Any] = {name: set() for name in kind.__dataclass_fields__}
    report = kind(**fields | {"missing_keys": set(tied), "error_msgs": [], "conversion_errors": {}})
    return report if "disk_offload_index" in fields else (report, None)


def _materialize(
    model: Any, dtype: torch.dtype, device_map: Mapping[str, Any] | None, absent: Collection[str] = ()
) -> None:
    """Put fakes in the place of the saved tensors that are on the meta device, except for the `absent` ones."""
    current().memory.assume(NOT_LOADED)
    if is_sharded(model):
        load_sharded(model)
        return
    _quantize(model)
    if "disk" in (device_map or {}).values():
        raise UndecidedError("the model does not fit the card and the host, and offloading to disk is not modelled")
    convert_as_loaded(model, dtype)
    made: dict[int, torch.Tensor] = {}
    for name, old in model.state_dict(keep_vars=True).items():
        if not isinstance(old, torch.Tensor) or not old.is_meta:
            continue
        if id(old) not in made:
            new = blank_tensor(old.shape, old.dtype, "meta" if name in absent else _device_of(name, device_map or {}))
            made[id(old)] = torch.nn.Parameter(new, old.requires_grad) if isinstance(old, torch.nn.Parameter) else new
            vars(made[id(old)]).update({**vars(old), **vars(made[id(old)]), private.IS_INITIALIZED: True})
        owner, _, attribute = name.rpartition(".")
        for table in weight_tables(model.get_submodule(owner)):
            if attribute in table:
                table[attribute] = made[id(old)]


def _device_of(name: str, device_map: Mapping[str, Any]) -> Any:
    """Return the device of the innermost module around a tensor that the map names."""
    while name and name not in device_map:
        name = name.rpartition(".")[0]
    return device_map.get(name, "cpu")


# ---- transformers 4


def _no_quantizer_4(original: _Function, cls: type, settings: Any, pre_quantized: bool = True) -> None:
    _quantization.set(Placement(settings, pre_quantized))


def _dtype_4(original: _Function, cls: type, dtype: Any, *args: Any) -> Any:
    placement = _quantization.get()
    return original(cls, placement.default_dtype if dtype is None and placement else dtype, *args)


def _init_context_4_50(original: _Function, *args: Any) -> Any:
    """Build a quantised model on the meta device, as later releases do with every model."""
    *others, is_on_meta = args
    return original(*others, is_on_meta or _quantization.get() is not None)


def _load_4(original: _Function, cls: type, model: Any, state_dict: Any, files: Any, *args: Any, **options: Any) -> Any:
    if files != []:
        return original(cls, model, state_dict, files, *args, **options)
    device_map = _default_devices(options["device_map"])
    _materialize(model, options["dtype"] or torch.get_default_dtype(), device_map)
    if device_map is not options["device_map"]:
        # transformers moves the buffers only for a map that it knows of.
        torch.nn.Module.to(model, device_map[""])
    # Nothing is missing, unexpected, mismatched or offloaded, and there are no errors.
    return model, [], [], [], None, []
