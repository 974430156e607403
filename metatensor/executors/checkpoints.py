"""Reading checkpoints."""

from __future__ import annotations

import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..core.dtypes import as_dtype
from ..graph.io.outputs import require_not_output
from ..runtime.errors import FormatError, RunError
from ..runtime.locations import warn_caller
from .arrays import is_torch_tensor, numpy_dtype, to_numpy
from .sparse import with_sparse_parts

# The names in a safetensors header, with ours and PyTorch's.
SAFETENSORS_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "C64": "complex64",
}
# Floats of less than a byte have no dtype here. They are read as the bytes that they are packed in.
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
# transformers puts a variant's name before the last suffix, and the number of a shard after it.
_VARIANT = re.compile(r"(?:\w*model(?:-\d+-of-\d+)?|.*\.index)\.(\w+)(?:-\d+-of-\d+)?\.(?:safetensors|bin|json)")
_PICKLED_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
SUFFIXES_IN_FOLDER = (".safetensors", ".json", *_PICKLED_SUFFIXES)
# Where training scripts keep the model's weights, beside the optimizer's state and the like.
_NESTING_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net")


def read_weights(source: Any) -> Mapping[str, Any]:
    """Read weights: a mapping, a .safetensors, .npz, .pt or .bin file, an index of shards, or a folder of these."""
    if isinstance(source, Mapping):
        # Another mapping may read each array only when it is asked for.
        return with_sparse_parts(source) if isinstance(source, dict) else source
    if not isinstance(source, str | os.PathLike):
        raise RunError(f"weights are a mapping or a path, not a {type(source).__name__}")
    path = Path(source)
    try:
        if path.is_dir():
            return _merged(_files_of_folder(path))
        if path.suffix == ".json":
            return _merged(shards_of(path))
        return _npz(path) if path.suffix == ".npz" else _arrays_in(path)
    except FormatError:
        raise
    except (
        OSError,
        EOFError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        RecursionError,
        MemoryError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise FormatError(f"cannot read the weights in {path}: {error}") from error


def has_config_beside(source: object) -> bool:
    """Whether the weights are a file or a folder as `save_pretrained` writes it."""
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(source)
    return ((path if path.is_dir() else path.parent) / "config.json").is_file()


def _arrays_in(file: Path) -> dict[str, Any]:
    require_not_output(file)
    with open(file, "rb") as opened:
        # Whatever it is called, a safetensors file has the length of its JSON header and then that.
        is_safetensors = opened.read(9)[8:] == b"{"
    return _unpickled(file) if file.suffix in _PICKLED_SUFFIXES and not is_safetensors else _mapped(file)


def shards_of(index: Path) -> list[Path]:
    names = set(json.loads(index.read_text("utf-8-sig"))["weight_map"].values())
    if any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
        raise FormatError(f"{index} names a shard outside its folder")
    return [index.parent / name for name in sorted(names)]


def _files_of_folder(folder: Path) -> list[Path]:
    """A checkpoint folder's shards: those that its indices list, or else all. Safetensors go before pickles."""
    files, indices = _plain_variant(folder, "*.safetensors", "*.safetensors.index*.json")
    if not indices and not files:
        files, indices = _plain_variant(folder, "*pytorch_model*.bin", "*.bin.index*.json")
    if not indices and not files:
        files = sorted(file for file in folder.iterdir() if file.suffix in _PICKLED_SUFFIXES)
        if not files:
            raise FormatError(f"there is no .safetensors, .bin or .pt file in {folder}")
        if len(files) > 1:
            raise FormatError(
                f"name the file in {folder} that has the weights: {first_few(file.name for file in files)}"
            )
    if not indices:
        return files
    shards = list(dict.fromkeys(shard for index in indices for shard in shards_of(index)))
    if others := [file.name for file in files if file not in shards]:
        warn_caller(f"the weights are those that {indices[0]} lists; not read: {first_few(others)}")
    return shards


def _plain_variant(folder: Path, *patterns: str) -> list[list[Path]]:
    """The files that match each pattern. As in `from_pretrained`, variants such as `model.fp16.bin` are passed over.

    A folder that has nothing else keeps them.
    """
    found = [sorted(folder.glob(pattern)) for pattern in patterns]
    plain = [[file for file in files if not _VARIANT.fullmatch(file.name)] for files in found]
    return plain if any(plain) else found


def _merged(files: Sequence[Path]) -> dict[str, Any]:
    """Read the shards of one checkpoint into one dict. A name may repeat only with the same contents."""
    arrays: dict[str, Any] = {}
    homes: dict[str, Path] = {}
    for file in files:
        for name, array in _arrays_in(file).items():
            if name in arrays and not _is_same(arrays[name], array):
                raise FormatError(
                    f"{homes[name].name} and {file.name} in {file.parent} hold different values for {name}, "
                    "so they are two checkpoints; name the file or the index that you mean"
                )
            arrays[name], homes[name] = array, file
    return arrays


def _is_same(first: Any, second: Any) -> bool:
    return bool(first.dtype == second.dtype and first.shape == second.shape and first.tobytes() == second.tobytes())


def first_few(names: Iterable[str]) -> str:
    """Join the first few names for a message, and count the rest."""
    names = list(names)
    return ", ".join(names) if len(names) <= 5 else f"{', '.join(names[:5])} and {len(names) - 5} more"


def _npz(path: Path) -> dict[str, Any]:
    import numpy

    require_not_output(path)
    with open(path, "rb") as file, numpy.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        return dict(archive)


def _mapped(path: Path) -> dict[str, Any]:
    """Map a safetensors file's arrays. The library only checks the file: its reader copies, and lacks bfloat16."""
    import numpy
    import safetensors

    try:
        safetensors.safe_open(str(path), "np")
    except safetensors.SafetensorError as error:
        raise FormatError(f"{path} is damaged or is no safetensors file: {error}") from error
    data = numpy.asarray(numpy.memmap(path, numpy.uint8, "r"))
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    arrays = {}
    for name, entry in json.loads(data[8:start].tobytes()).items():
        if name != "__metadata__":
            first, last = entry["data_offsets"]
            kind, shape, content = entry["dtype"], entry["shape"], data[start + first : start + last]
            if kind in _PACKED_BITS:
                row_bytes, spare_bits = divmod(shape[-1] * _PACKED_BITS[kind], 8)
                arrays[name] = content if spare_bits else content.reshape(*shape[:-1], row_bytes)
            else:
                arrays[name] = content.view(numpy_dtype(as_dtype(SAFETENSORS_DTYPES.get(kind, kind)))).reshape(shape)
    return arrays


def _unpickled(path: Path) -> dict[str, Any]:
    """Load a PyTorch checkpoint with `weights_only`, which builds tensors and containers and runs no other code."""
    try:
        import torch
    except ImportError as error:
        raise FormatError(f"only PyTorch reads {path}; install it, or convert the file to safetensors") from error
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        # PyTorch's own message advises turning the protection off.
        raise FormatError(
            f"{path} is damaged, or holds more than tensors and plain containers, which is not safe to read; "
            "save the model's state_dict() alone"
        ) from error
    while isinstance(content, Mapping) and (
        inner := [content[key] for key in _NESTING_KEYS if isinstance(content.get(key), Mapping)]
    ):
        content = inner[0]
    if not isinstance(content, Mapping):
        raise FormatError(f"{path} holds a {type(content).__name__}, not a state_dict")
    arrays = {str(name): to_numpy(item) for name, item in with_sparse_parts(content).items() if is_torch_tensor(item)}
    if not arrays:
        raise FormatError(f"{path} holds no tensors at its top, only: {first_few(map(str, content)) or 'nothing'}")
    return arrays
