"""`from_pretrained` and its kin without weights: nothing large is downloaded or read."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...runtime.patching import replace
from ...symbolic import UndecidedError
from ...torch.module_copies import weight_tables
from ...tracing.dispatch import current
from ...workloads.adapters import use_quantized_lora
from ...workloads.hub.dtypes import build_diffusers_model, convert_as_loaded
from ...workloads.hub.files import Repository
from ...workloads.quantization import quantize
from ..hooks import when_imported
from ..network.weights import WEIGHT_SUFFIXES
from ..tensors.methods import blank_tensor
from .checkpoints import AbsentWeights
from .placement import Placement

_Function = Callable[..., Any]
_NOT_LOADED = "Pretrained weights were not loaded: each model is built from its config."


def install(warn: Callable[[str], None]) -> None:
    """The libraries do all the rest themselves, from the choice of dtype to the tying of weights."""
    when_imported("transformers.modeling_utils", _Transformers(warn).install)
    when_imported("transformers.generation.stopping_criteria", _generate_to_the_end)
    when_imported("diffusers.models.modeling_utils", _install_diffusers)
    when_imported("peft.tuners.tuners_utils", lambda module: replace(module.BaseTuner, "inject_adapter", _inject))
    replace(torch.hub, "load_state_dict_from_url", _weights_at_url)
    replace(torch.nn.Module, "load_state_dict", _load_state_dict)


def _materialize(model: torch.nn.Module, device_of: Callable[[str], Any]) -> None:
    """Replace the saved tensors of a model on the meta device. `device_of` gives the device for a name."""
    made: dict[int, torch.Tensor] = {}
    for name, old in model.state_dict(keep_vars=True).items():
        if not isinstance(old, torch.Tensor) or not old.is_meta:
            continue
        if id(old) not in made:
            new = blank_tensor(old.shape, old.dtype, device_of(name))
            made[id(old)] = torch.nn.Parameter(new, old.requires_grad) if isinstance(old, torch.nn.Parameter) else new
            vars(made[id(old)]).update({**vars(old), **vars(made[id(old)]), "_is_hf_initialized": True})
        owner, _, attribute = name.rpartition(".")
        for table in weight_tables(model.get_submodule(owner)):
            if attribute in table:
                table[attribute] = made[id(old)]
    current().memory.assume(_NOT_LOADED)


class _Transformers:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        # What the model that is being loaded asks for. Our own layers stand in for the quantisation libraries'.
        self._quantization: ContextVar[Placement | None] = ContextVar("quantization", default=None)

    def install(self, module: Any) -> None:
        self._module = module
        model = module.PreTrainedModel
        replace(module, "_get_resolved_checkpoint_files", self._no_files)
        replace(module, "get_hf_quantizer", self._no_quantizer)
        replace(module, "_get_device_map", self._device_map)
        replace(model, "_load_pretrained_model", self._load)

    def _no_files(self, original: _Function, pretrained_model_name_or_path: Any, **options: Any) -> Any:
        """The second result is where transformers looks for the dtype if the config names none."""
        name, dtype = str(pretrained_model_name_or_path), None
        if torch.cuda.is_available() and importlib.util.find_spec("kernels"):
            current().memory.assume("Kernels from the Hub are switched off, so the model runs on PyTorch's own.")
        if pretrained_model_name_or_path is None:
            return None, None
        if os.path.isdir(name):
            subfolder = (options.get("download_kwargs") or {}).get("subfolder") or ""
            dtype = Repository(name, is_local=True, subfolder=subfolder).dtype_of_weights()
            if not any(each.suffix in WEIGHT_SUFFIXES for each in Path(name, subfolder).iterdir()):
                self._warn(f"{name} has no file of weights, which a real run needs.")
        return [], {"dtype": getattr(torch, dtype or "float32")}

    def _no_quantizer(
        self, original: _Function, config: Any, asked: Any, device_map: Any, *_: Any, **named: Any
    ) -> Any:
        if named.get("gguf_file"):
            raise UndecidedError("a model that is loaded from a GGUF file is not modelled")
        own = getattr(config, "quantization_config", None)
        settings, placement = own or asked, None
        if settings is not None:
            placement = Placement(settings if isinstance(settings, dict) else settings.to_dict(), bool(own))
            placement.validate_environment(device_map)
        self._quantization.set(placement)
        if settings is not None and device_map is None and torch.cuda.is_available():
            device_map = {"": torch.device("cuda", 0)}
        return None, config, device_map

    def _device_map(self, original: _Function, model: Any, device_map: Any, max_memory: Any, quantizer: Any) -> Any:
        """A quantised model is packed first, so that it is placed by its packed size."""
        placement = self._quantization.get()
        self._quantize(model)
        return original(model, device_map, max_memory, placement)

    def _quantize(self, model: Any) -> None:
        if (placement := self._quantization.get()) is not None:
            self._quantization.set(None)
            quantized = quantize(model, placement.settings, on_gpu=torch.cuda.is_available(), in_transformers=True)
            for sentence in quantized.assumptions:
                current().memory.assume(sentence)

    def _load(self, original: _Function, model: Any, state_dict: Any, files: Any, config: Any, *args: Any) -> Any:
        if files != []:
            # An adapter, or weights that the script has at hand.
            return original(model, state_dict, files, config, *args)
        self._quantize(model)
        if "disk" in (config.device_map or {}).values():
            raise UndecidedError("the model does not fit the card and the host, and offloading to disk is not modelled")
        convert_as_loaded(model, config.dtype)
        # A tied weight is missing from a checkpoint, and is tied once the rest is there.
        tied = getattr(model, "all_tied_weights_keys", {})
        device_of = partial(self._module.get_device, config.device_map, valid_torch_device=True)
        _materialize(model, lambda name: "meta" if name in tied else device_of(name))
        kind = self._module.LoadStateDictInfo
        fields: dict[str, Any] = {name: set() for name in kind.__dataclass_fields__}
        return kind(**fields | {"missing_keys": set(tied), "error_msgs": [], "conversion_errors": {}}), None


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
        current().memory.assume(_NOT_LOADED)
        is_on_card = options.get("device_map") not in (None, "cpu") and torch.cuda.is_available()
        return model.cuda() if is_on_card else model

    replace(module.ModelMixin, "from_pretrained", from_pretrained)


def _weights_at_url(original: _Function, url: str, model_dir: str | None = None, *args: Any, **options: Any) -> Any:
    name = options.get("file_name") or os.path.basename(url.partition("?")[0])
    if os.path.exists(os.path.join(model_dir or os.path.join(torch.hub.get_dir(), "checkpoints"), name)):
        return original(url, model_dir, *args, **options)
    current().memory.assume(_NOT_LOADED)
    return AbsentWeights()


def _load_state_dict(original: _Function, model: torch.nn.Module, state_dict: Any, *args: Any, **options: Any) -> Any:
    return original(
        model, model.state_dict() if isinstance(state_dict, AbsentWeights) else state_dict, *args, **options
    )
