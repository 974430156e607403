"""Reading back a checkpoint that this run has saved. It lacks the shards of the ranks that have not run yet."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from torch import distributed

from ....runtime.patching import replace
from ...hooks import when_imported

_Function = Callable[..., Any]


class Shards:
    """Lets the shards that are there stand for the missing ones, which are as large."""

    def __init__(self) -> None:
        self._folders: set[str] = set()

    def install(self) -> None:
        when_imported("deepspeed.runtime.engine", self._patch_engine)
        when_imported("deepspeed.utils.zero_to_fp32", lambda module: replace(module, "get_checkpoint_files", self._all))

    def _patch_engine(self, module: Any) -> None:
        replace(module.DeepSpeedEngine, "save_checkpoint", self._save)
        replace(module.DeepSpeedEngine, "_get_mp_rank_zero_checkpoint_names", self._names)

    def _save(self, original: _Function, engine: object, /, save_dir: Any, *args: Any, **options: Any) -> Any:
        self._folders.add(os.path.realpath(save_dir))
        return original(engine, save_dir, *args, **options)

    def _was_saved(self, shard: str) -> bool:
        """A shard lies in the folder of its tag, inside the one that was given to `save_checkpoint`."""
        return os.path.dirname(os.path.dirname(os.path.realpath(shard))) in self._folders and os.path.exists(shard)

    def _names(self, original: _Function, /, *args: Any, **options: Any) -> list[str]:
        """The engine reads only its own shard, but checks that all are there."""
        names: list[str] = original(*args, **options)
        saved = next(filter(self._was_saved, names), None)
        return [name if saved is None or os.path.exists(name) else saved for name in names]

    def _all(self, original: _Function, /, *args: Any, **options: Any) -> list[str]:
        """The files that are joined into weights in float32."""
        files: list[str] = original(*args, **options)
        if "zero_pp_rank" in os.path.basename(files[0]) and self._was_saved(files[0]) and distributed.is_initialized():
            return files[:1] * distributed.get_world_size()
        return files
