"""All that a measurement depends on beside the call: the processor, PyTorch's version, and its settings.

PyTorch is imported only where it is needed, so that an answer from the caches does without it.
"""

from __future__ import annotations

import importlib.util
import json
import os
import platform
import sys
from dataclasses import astuple, dataclass
from operator import attrgetter
from typing import NamedTuple

from ...core.cards import Card
from ...runtime.disk_cache import DiskCache, digest

# Below `torch.backends`. A parent comes before the settings that override it.
_SETTINGS = "mkldnn.enabled", "mkldnn.deterministic", "cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic"
# PyTorch 2.9 replaced these flags by the precisions.
_TF32_FLAGS = "cuda.matmul.allow_tf32", "cudnn.allow_tf32"
_PRECISIONS = (
    *(f"{name}.fp32_precision" for name in ("mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")),
    *(f"{name}.fp32_precision" for name in ("cuda.matmul", "cudnn.conv", "cudnn.rnn")),
)
# The environment variables that start so steer kernels, threads or the C library's allocator.
_VARIABLES = (
    *("ONEDNN_", "DNNL_", "MKL", "OPENBLAS_", "OMP_", "GOMP_", "KMP_", "ATEN_", "TORCH_MKLDNN_"),
    *("MALLOC_", "LD_PRELOAD"),
    *("CUBLAS", "CUDNN_", "TORCH_CUDNN_", "TORCH_BLAS_", "TORCH_ALLOW_TF32", "NVIDIA_TF32_", "CUDA_VISIBLE_DEVICES"),
)
# A card's memory as PyTorch reports it moves a little with the driver and with error correction.
_MEMORY_TOLERANCE = 0.08
# What a process found when it had only just imported PyTorch.
_FRESH_MACHINES = DiskCache("machines", most_bytes=1 << 20)


class Gpu(NamedTuple):
    """One of this machine's GPUs."""

    ordinal: int
    product: str
    capability: tuple[int, int]
    total_bytes: int
    multiprocessors: int
    libraries: str

    def is_a(self, card: Card) -> bool:
        """Whether this GPU is that card, by capability, multiprocessors and memory. Names vary with the board."""
        return (
            self.capability == card.capability
            and card.multiprocessors in (None, self.multiprocessors)
            and abs(self.total_bytes / card.usable_bytes - 1) <= _MEMORY_TOLERANCE
        )


@dataclass(frozen=True)
class Machine:
    """A process's view of the machine. Its `repr` is part of the cache's keys."""

    processor: str
    features: str
    version: str
    threads: int
    is_deterministic: bool
    settings: tuple[tuple[str, object], ...]
    environment: tuple[tuple[str, str], ...]

    def adopt(self) -> None:
        """Give this process the same settings. It has the environment from its parent."""
        import torch

        torch.set_num_threads(self.threads)
        if self.is_deterministic:
            torch.use_deterministic_algorithms(True, warn_only=True)
        for path, value in self.settings:
            owner, _, name = path.rpartition(".")
            if attrgetter(path)(torch.backends) != value:
                setattr(attrgetter(owner)(torch.backends), name, value)


def this_machine() -> Machine:
    """Describe this machine as it is set up now. That changes nothing, and does not start CUDA."""
    if sys.modules.get("torch") is not None:
        return _read_machine()
    key = _key_of_installation()
    kept = _FRESH_MACHINES.fetch([key]).get(key)
    if kept is None:
        return note_fresh_machine()
    processor, features, version, threads, is_deterministic, settings, environment = json.loads(kept)
    settings, environment = tuple(map(tuple, settings)), tuple(map(tuple, environment))
    return Machine(processor, features, version, threads, is_deterministic, settings, environment)


def note_fresh_machine() -> Machine:
    """Read the machine and keep it for processes without PyTorch. Call it only where no setting can have changed."""
    key, machine = _key_of_installation(), _read_machine()
    _FRESH_MACHINES.store({key: json.dumps(astuple(machine)).encode()})
    return machine


def _key_of_installation() -> bytes:
    """All that decides how PyTorch starts up: the host, the cores that may be used, its files and the environment."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'torch'", name="torch")
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    host = platform.node(), platform.machine(), platform.release()
    return digest(repr((host, cores, spec.origin, os.stat(spec.origin).st_ctime_ns, _environment())))


def _environment() -> tuple[tuple[str, str], ...]:
    return tuple(sorted(setting for setting in os.environ.items() if setting[0].startswith(_VARIABLES)))


def _read_machine() -> Machine:
    import torch

    features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    paths = _SETTINGS + (_PRECISIONS if hasattr(torch.backends.cudnn, "conv") else _TF32_FLAGS)
    return Machine(
        processor=str(features.get("cpu_name") or platform.machine()).strip(),
        features=f"{platform.system()} {torch.backends.cpu.get_cpu_capability()} {sorted(features.items())}",
        version=f"{torch.__version__} {torch.version.git_version}",
        threads=torch.get_num_threads(),
        is_deterministic=torch.are_deterministic_algorithms_enabled(),
        settings=tuple((path, attrgetter(path)(torch.backends)) for path in paths),
        environment=_environment(),
    )


def gpus_here() -> list[Gpu]:
    """List this machine's GPUs. That starts CUDA, so only the worker calls it."""
    import torch

    if not torch.cuda.is_available() or torch.version.cuda is None:
        return []
    libraries = f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [
        Gpu(ordinal, gpu.name, (gpu.major, gpu.minor), gpu.total_memory, gpu.multi_processor_count, libraries)
        for ordinal, gpu in enumerate(found)
    ]
