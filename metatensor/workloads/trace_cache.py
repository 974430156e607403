"""The traces behind a memory estimate of an `hf:` target, kept on disk, so that later questions need no PyTorch.

A key holds all that is known before a trace: the options, the card, the limits and what can be imported from where.
An entry lists what the trace then read, the repository's files and the code that ran, and is used only while those
are the same. An answer that took many traces is kept in the same way, with all that they read.
"""

from __future__ import annotations

import json
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from importlib.machinery import all_suffixes
from typing import Any

from ..analysis.memory.estimate import MemoryModel, PathMemory, audited_path
from ..analysis.paths.explorer import Path, PathExplorer
from ..api.memory import Memory
from ..api.program import Program
from ..graph.io.pickling import from_bytes, to_bytes
from ..hardware.fused_kernels import FUSED_KERNELS
from ..hardware.fusion import COMPILED_OPERATORS
from ..runtime import log
from ..runtime.disk_cache import DiskCache, digest, file_stamp
from ..runtime.errors import OperatorError
from ..symbolic import MetaTensorError, Steering
from ..symbolic.limits import current_limits
from ..tracing.target import TraceTarget
from .hub.files import Reading, Repository, noting_readings

TRACES = DiskCache("traces", most_bytes=512 << 20)
# The variables that start so steer PyTorch or transformers.
_VARIABLES = ("TORCH", "PYTORCH", "TRANSFORMERS", "DIFFUSERS", "CUBLAS", "CUDNN", "ONEDNN", "DNNL", "USE_", "DISABLE_")
_SUFFIXES = (*all_suffixes(), ".dist-info", ".egg-info")
_MAIN = "main"
# The names under which the program itself is among the modules, in its own process and in a worker.
_SCRIPTS = ("__main__", "__mp_main__")
_OPERATORS = {operator.name: operator for operator in (*COMPILED_OPERATORS, *FUSED_KERNELS)}
# What does not go through: something in the trace that only a framework can rebuild.
_CANNOT_BE_KEPT = (pickle.PicklingError, MetaTensorError, RecursionError, TypeError, AttributeError)


@dataclass
class Sources:
    """What something was worked out from: the stamp of each file of code, and what was read from repositories."""

    stamps: dict[str, list[int] | None] = field(default_factory=dict)
    readings: list[Reading] = field(default_factory=list)

    def add(self, other: Sources) -> None:
        self.stamps |= other.stamps
        self.readings += [reading for reading in other.readings if reading not in self.readings]


def sources_of(memories: Iterable[Memory]) -> Sources | None:
    """Those of these estimates' traces so far, and this process's code. None if one is not from `cached_memory`."""
    sources = Sources(_code_stamps())
    for memory in memories:
        explorer = memory._model.explorer
        if not isinstance(explorer, _CachingExplorer):
            return None
        sources.add(explorer.entries.sources)
    return sources


def kept_answer(description: object) -> Any:
    """What `keep_answer` was given for this description, or None if that is missing or a source has changed."""
    return _Entries(description).get(_MAIN)


def keep_answer(description: object, answer: object, sources: Sources) -> None:
    """Keep an answer that consists of plain data."""
    _Entries(description, sources).put(_MAIN, answer)


def cached_memory(
    description: object, build: Callable[[], TraceTarget], estimate: Callable[[TraceTarget], Memory]
) -> Memory:
    """`estimate(build())`, from the cache if it is there. The `repr` of `description` says what `build` makes."""
    entries = _Entries(description)
    found = entries.get(_MAIN)
    log.debug(__name__, "the cache %s this trace", "lacks" if found is None else "has")
    if found is not None:
        memories, value_branches, had_hints = found
        model = MemoryModel(PathExplorer(None), next(iter(memories)))
        model.by_path.update(memories)
        model.alternatives, model.value_branches = list(memories)[1:], value_branches
        model.explorer = _CachingExplorer(entries, model.by_path, cache(lambda: _explorer_of(build(), had_hints)))
        return Memory(Program([model.main], None), model)
    with noting_readings() as entries.sources.readings:
        target = build()
    memory = estimate(target)
    model = memory._model
    if model.main.graph.repeats:
        # Its paths come from two explorers, and need the live function.
        return memory
    memories = {path: _worked_out(model.on(path)) for path in (model.main, *model.alternatives)}
    entries.put(_MAIN, (memories, model.value_branches, bool(target.hints.redirected or target.hints.plain_sizes)))
    live = model.explorer
    model.explorer = _CachingExplorer(entries, model.by_path, lambda: live)
    return Memory(Program([model.main], target), model)


def _explorer_of(target: TraceTarget, had_hints: bool) -> PathExplorer:
    explorer = PathExplorer(target)
    explorer.track_hashed_sizes()
    if had_hints:
        # The first traces taught the target how it must be traced, and it has to learn that again.
        audited_path(explorer)
    return explorer


def _worked_out(memory: PathMemory) -> PathMemory:
    """Compute the slow properties that are the same at all sizes, so that the cache keeps them too."""
    _ = memory.short_cases, [memory.on_device(each).schedule for each in memory.devices if each.startswith("cuda")]
    return memory


class _CachingExplorer(PathExplorer):
    """Builds the model only for a path that the cache lacks."""

    def __init__(self, entries: _Entries, memories: Any, live: Callable[[], PathExplorer]) -> None:
        super().__init__(None)
        self.entries, self._memories, self._live = entries, memories, live
        self.can_trace = True

    def trace(
        self, steering: Steering | None = None, specialized: Mapping[str, int] | None = None, compiled: bool = False
    ) -> Path:
        name = repr((steering, specialized, compiled))
        path: Path
        path, memory = self.entries.get(name) or self._traced(name, steering, specialized, compiled)
        if memory is not None:
            self._memories[path] = memory
        return path

    def _traced(
        self, name: str, steering: Steering | None, specialized: Mapping[str, int] | None, compiled: bool
    ) -> tuple[Path, PathMemory | None]:
        path = self._live().trace(steering, specialized, compiled)
        if path.error is None:
            found = path, _worked_out(PathMemory(path.graph, path.layouts_at))
            # Inductor's process may only have run out of memory this once.
            if path.graph.memory.left_eager is None:
                self.entries.put(name, found)
            return found
        if not path.is_undecided:
            # Only the text of a fault reaches an answer, and its class may be a framework's.
            self.entries.put(name, (replace(path, error=OperatorError(str(path.error))), None))
        return path, None


class _Entries:
    """The cache's entries for one target with its options."""

    def __init__(self, description: object, sources: Sources | None = None) -> None:
        settings = sorted(setting for setting in os.environ.items() if _steers(setting[0]))
        self._prefix = repr((description, current_limits(), settings, sys.version, _importable(), __file__))
        # Of the entries that were read or written.
        self.sources = sources or Sources()

    def get(self, name: str) -> Any:
        """Read an entry from the cache. None if it is missing, damaged or stale."""
        key = digest(self._prefix + name)
        head, _, body = TRACES.fetch([key]).get(key, b"").partition(b"\n")
        if not head:
            return None
        stamps, rows = json.loads(head)
        readings = [Reading(Repository(**repository), file, answer) for repository, file, answer in rows]
        if any(file_stamp(file) != stamp for file, stamp in stamps.items()):
            return None
        # The main entry's readings are checked against the repository, and the others' against those.
        if not (all(map(Reading.still_holds, readings)) if name == _MAIN else readings == self.sources.readings):
            return None
        self.sources = Sources(self.sources.stamps | stamps, readings)
        # A rule that a library defines when it is imported is unknown until then.
        with suppress(MetaTensorError, pickle.UnpicklingError):
            return from_bytes(body, _OPERATORS)
        return None

    def put(self, name: str, item: object) -> None:
        rows = [(asdict(reading.repository), reading.file, reading.answer) for reading in self.sources.readings]
        self.sources.stamps |= _code_stamps()
        head = json.dumps([self.sources.stamps, rows]).encode()
        with suppress(*_CANNOT_BE_KEPT):
            TRACES.store({digest(self._prefix + name): head + b"\n" + to_bytes(item, _OPERATORS)})


def _steers(variable: str) -> bool:
    """Where a cache lies changes no trace. PyTorch sets such a variable on import, which must not change a key."""
    return variable.startswith(_VARIABLES) and not variable.endswith("_CACHE_DIR")


def _importable() -> list[object]:
    """Each place on the module path, in order, with its modules and the versions of its packages.

    So a key changes if a module would come from elsewhere. A package that is added may change what transformers does.
    """
    places: list[object] = []
    for place in dict.fromkeys(map(os.path.realpath, sys.path)):
        try:
            names = sorted(name for name in os.listdir(place) if _is_importable(place, name))
        except OSError:
            # A zip file, or nothing.
            places.append((place, file_stamp(place)))
            continue
        # `python -m` puts the working folder on the path, and answers should carry over between folders of data.
        if names or not os.path.samefile(place, os.curdir):
            places.append((place, names))
    return places


def _is_importable(folder: str, name: str) -> bool:
    return name.endswith(_SUFFIXES) or os.path.isfile(os.path.join(folder, name, "__init__.py"))


def _code_stamps() -> dict[str, list[int] | None]:
    """The stamps of the files of the imported modules. A version does not tell that someone has edited one."""
    # `vars`, since a lazy module imports on any access to an attribute.
    modules = [module for name, module in list(sys.modules.items()) if name not in _SCRIPTS]
    files = [vars(module).get("__file__") for module in modules if hasattr(module, "__dict__")]
    return {file: file_stamp(file) for file in files if isinstance(file, str) and os.path.isabs(file)}
