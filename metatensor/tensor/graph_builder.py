"""Tracing functions that are written for MetaTensors."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..executors.arrays import is_ndarray, layout_of
from ..executors.sources import ArraySource
from ..graph.graph import Role
from ..runtime.redirection import Shims
from ..tracing.adapter import TensorAdapter
from ..tracing.builder import GraphBuilder
from ..tracing.frontend import Frontend
from ..tracing.loops.support import LoopSupport
from .adapter import ADAPTER
from .loops import MetaLoops
from .shims import HASH_PINS, MetaShims
from .tensor import MetaTensor


class MetaGraphBuilder(GraphBuilder):
    """Takes MetaTensors and NumPy arrays as inputs. The other front ends build on it, so they take them too."""

    adapter: TensorAdapter = ADAPTER
    spec_type = MetaTensor
    shims: Shims = MetaShims()
    loop_support: type[LoopSupport] = MetaLoops
    is_default = True

    def entered(self) -> AbstractContextManager[None]:
        return HASH_PINS.applied() if self.watches_hashes else nullcontext()

    def convert(self, item: Any, path: str) -> Any:
        if is_ndarray(item):
            layout = layout_of(item)
            return self.adapter.wrap(self.add(path, Role.INPUT, layout, ArraySource(item, layout)))
        return super().convert(item, path)


FRONTEND = Frontend("meta", MetaGraphBuilder)
