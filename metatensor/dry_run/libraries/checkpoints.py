"""Saving and loading without weights: `torch.save`, `torch.load` and safetensors."""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch

from ... import torch_private
from ...executors.checkpoints import SAFETENSORS_DTYPES
from ...runtime.patching import replace
from ..filesystem.view import Files
from ..hooks import update_aliases
from ..network.weights import SAFETENSORS_PREFIX, is_placeholder, missing_bytes
from ..tensors.blank import blank_tensor
from ..tensors.host import HostTensors, is_real
from ..tensors.methods import device_of_unpickled

_Function = Callable[..., Any]
# The keys of a model's or an optimizer's state. Other tensors in a file may be the data set, and stay real.
_WEIGHT_KEY = re.compile(r".*\..*|.*(weight|bias|embed\w*|exp_avg\w*|momentum_buffer|square_avg)")
# Smaller weights cost nothing to keep, and a script may read them, as it does an optimizer's count of steps.
_LEAST_FAKE_ELEMENTS = 1 << 12
# A file in PyTorch's old format cannot be mapped. Above this size, its tensors are left blank.
_MOST_READ_BYTES = 256 << 20
_LEAST_MAPPED_BYTES = 1 << 20
_DTYPES = {name: getattr(torch, dtype) for name, dtype in SAFETENSORS_DTYPES.items() if hasattr(torch, dtype)}


def _is_weight(key: object, count: int) -> bool:
    return isinstance(key, str) and count >= _LEAST_FAKE_ELEMENTS and _WEIGHT_KEY.fullmatch(key) is not None


class AbsentWeights(dict[str, Any]):
    """A state dict that was not downloaded, or a checkpoint that holds one under any key. Any model takes it."""

    def __missing__(self, key: str) -> AbsentWeights:
        return self


class Checkpoints:
    """Weights are loaded as fake tensors. What is saved goes to the overlay, where the script can load it again."""

    def __init__(self, files: Files, host: HostTensors, on_save: Callable[[], None]) -> None:
        self._files, self._host, self._on_save = files, host, on_save
        self._began = time.time()

    def install(self) -> None:
        replace(torch, "save", self._save)
        replace(torch, "load", self._load)
        vars(torch.serialization).update(save=torch.save, load=torch.load)
        replace(torch, "PyTorchFileReader", self._open_archive)
        replace(safetensors.torch, "save_file", self._save_safetensors)
        replace(safetensors.torch, "save", self._safetensors_bytes)
        real_open, real_serialize = safetensors.safe_open, safetensors.serialize_file
        replace(safetensors, "safe_open", self._open_safetensors)
        replace(safetensors, "serialize_file", self._serialize)
        aliases: dict[int, object] = {
            id(real_open): safetensors.safe_open,
            id(real_serialize): safetensors.serialize_file,
        }
        update_aliases(aliases, [safetensors.torch])

    def _save(self, original: _Function, obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        self._on_save()
        if not isinstance(f, str | os.PathLike):
            original(obj, f, *args, **kwargs)
            return
        with open(f, "wb") as file:
            original(obj, file, *args, **kwargs)

    def _load(self, original: _Function, f: Any, map_location: Any = None, *args: Any, **options: Any) -> Any:
        """The file is mapped, so that only what the script reads of it takes memory."""
        name = f if isinstance(f, str | os.PathLike) else getattr(f, "name", None)
        has_path = isinstance(name, str | os.PathLike) and os.path.isfile(name) and (name is f or f.tell() == 0)
        if is_placeholder(name if has_path else f):
            return AbsentWeights()
        devices: dict[int, Any] = {}

        def on_host(storage: torch.UntypedStorage, saved_on: str) -> torch.UntypedStorage:
            devices[torch_private.storage_id(storage)] = _target_device(saved_on, map_location)
            return storage

        is_mapped = has_path and zipfile.is_zipfile(str(name)) and not self._is_small_and_new(str(name))
        is_skipped = has_path and not is_mapped and os.path.getsize(str(name)) > _MOST_READ_BYTES
        with torch.serialization.skip_data() if is_skipped else nullcontext(), _mapping_fakes(map_location):
            source = self._files.located(name) if is_mapped else f
            loaded = original(source, on_host, *args, **options | {"mmap": is_mapped})
        return _Placement(self._host, devices, map_location).placed(loaded, None)

    def _is_small_and_new(self, path: str) -> bool:
        """Whether to read a file that this run has written. Writing it again would kill a process that maps it."""
        status = os.stat(path)
        return status.st_mtime >= self._began and status.st_size <= _MOST_READ_BYTES

    def _open_archive(self, original: _Function, source: Any) -> Any:
        """Lazy loaders read a checkpoint through this, one tensor at a time."""
        if not isinstance(source, str):
            return original(source)
        path = self._files.located(source)
        return _MappedArchive(original(path), os.fspath(path))

    def _serialize(self, original: _Function, tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
        original(tensors, self._files.located(filename, writes=True, keeps_contents=False), *args, **kwargs)

    def _save_safetensors(
        self, original: _Function, tensors: Mapping[str, torch.Tensor], filename: Any, metadata: Any = None
    ) -> None:
        """A header, and a hole in the file where fake tensors' bytes would be."""
        self._on_save()
        if all(map(is_real, tensors.values())):
            original(tensors, filename, metadata)
            return
        header, nbytes = _safetensors_header(tensors, metadata)
        with open(filename, "wb") as file:
            file.write(header)
            file.truncate(len(header) + nbytes)

    def _safetensors_bytes(
        self, original: _Function, tensors: Mapping[str, torch.Tensor], metadata: Any = None
    ) -> bytes:
        """A header, with zeros if they are few. A file with only a header opens as a whole one does."""
        self._on_save()
        if all(map(is_real, tensors.values())):
            return bytes(original(tensors, metadata))
        header, nbytes = _safetensors_header(tensors, metadata)
        return header + bytes(nbytes if nbytes <= _MOST_READ_BYTES else 0)

    def _open_safetensors(
        self, original: _Function, filename: Any, framework: str, device: Any = "cpu", **options: Any
    ) -> Any:
        path = self._files.located(filename)
        if holes := missing_bytes(path):
            # Only the header was downloaded.
            path = shutil.copy(path, tempfile.mkdtemp())
            os.truncate(path, os.path.getsize(path) + holes)
        if framework not in ("pt", "torch", "pytorch"):
            return original(path, framework, device, **options)
        # Opened for PyTorch, the whole file would be mapped as writable, which a small machine refuses.
        return _Safetensors(original(path, "numpy"), lambda: original(path, "pt"), device)


def _safetensors_header(tensors: Mapping[str, torch.Tensor], metadata: Any) -> tuple[bytes, int]:
    """The start of a file with these tensors, and the number of bytes that would follow."""
    names = {dtype: name for name, dtype in _DTYPES.items()}
    header, end = {"__metadata__": metadata} if metadata else {}, 0
    for key, tensor in tensors.items():
        start, end = end, end + tensor.numel() * tensor.element_size()
        header[key] = {"dtype": names[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return SAFETENSORS_PREFIX.pack(len(text)) + text, end


class _MappedArchive:
    """A file of `torch.save`'s whose large records are mapped, and so take no memory until they are read."""

    def __init__(self, reader: Any, path: str) -> None:
        self._reader, self._path = reader, path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def get_storage_from_record(self, name: str, nbytes: int, kind: Any) -> Any:
        if kind is not torch.UntypedStorage or nbytes < _LEAST_MAPPED_BYTES:
            return self._reader.get_storage_from_record(name, nbytes, kind)
        offset = self._reader.get_record_offset(name)
        mapped = np.memmap(self._path, np.uint8, "c", offset, (nbytes,))
        with torch_private.no_modes():
            return torch.from_numpy(mapped)


class _Placement:
    """Gives what `torch.load` has read fake weights, and puts each tensor on its device."""

    def __init__(self, host: HostTensors, devices: dict[int, Any], map_location: Any) -> None:
        """`devices` has the target of each storage, by PyTorch's identity of it."""
        self._host, self._devices, self._map_location = host, devices, map_location
        # Tied weights are one tensor in the file, and stay one.
        self._weights: dict[object, torch.Tensor] = {}

    def placed(self, item: Any, key: object) -> Any:
        if isinstance(item, dict):
            for name, part in list(item.items()):
                item[name] = self.placed(part, name)
        elif type(item) in (list, tuple):
            return type(item)(self.placed(part, key) for part in item)
        elif is_real(item):
            return self._tensor(item, key)
        elif isinstance(item, torch.nn.Module) and isinstance(self._map_location, str | torch.device):
            return item.to(self._map_location)
        return item

    def _tensor(self, real: torch.Tensor, key: object) -> torch.Tensor:
        storage = torch_private.storage_id(real.untyped_storage())
        device, identity = self._devices.get(storage, "cpu"), (storage, real.storage_offset(), real.shape)
        if not _is_weight(key, real.numel()):
            self._host.count_as_loaded(real)
            return real.to(device)
        if identity not in self._weights:
            self._weights[identity] = blank_tensor(real.shape, real.dtype, device)
        return self._weights[identity]


@contextmanager
def _mapping_fakes(map_location: Any) -> Iterator[None]:
    """A block in which fake tensors are loaded straight to their target, and take no room where they were saved."""
    token = device_of_unpickled.set(lambda saved_on: _target_device(saved_on, map_location))
    try:
        yield
    finally:
        device_of_unpickled.reset(token)


def _target_device(saved_on: str, map_location: Any) -> Any:
    if isinstance(map_location, Mapping):
        return map_location.get(saved_on, saved_on)
    if callable(map_location):
        # Nearly always `lambda storage, _: storage`, which means the host.
        return "cpu"
    return saved_on if map_location is None else map_location


class _Safetensors:
    """An open file, whose weights come as fake tensors."""

    def __init__(self, header: Any, with_data: Callable[[], Any], device: Any) -> None:
        self._header, self._with_data, self._target = header, with_data, device

    def __enter__(self) -> _Safetensors:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._header, name)

    def get_tensor(self, key: str) -> torch.Tensor:
        described = self._header.get_slice(key)
        shape = torch.Size(described.get_shape())
        if _is_weight(key, shape.numel()):
            return blank_tensor(shape, _DTYPES[described.get_dtype()], self._target)
        tensor: torch.Tensor = self._with_data().get_tensor(key)
        return tensor.to(self._target)

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {key: self.get_tensor(key) for key in self._header.offset_keys()}

    def get_slice(self, key: str) -> _Slice:
        return _Slice(self._header.get_slice(key), lambda: self.get_tensor(key))


class _Slice:
    def __init__(self, described: Any, whole: Callable[[], torch.Tensor]) -> None:
        self.get_shape, self.get_dtype, self._whole = described.get_shape, described.get_dtype, whole

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._whole()[index]
