"""The settings of PyTorch's CUDA allocator, in the syntax of `PYTORCH_ALLOC_CONF`.

Keys, limits and precedence are those of c10/core/AllocatorConfig.cpp and c10/cuda/CUDAAllocatorConfig.cpp.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..symbolic import SpecError

MIB = 1 << 20
# Every request is rounded up to a multiple of this.
GRAIN = 512
# PyTorch reads only the first of these that is set, even if that is empty.
VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
# Sizes are rounded by the power of two below them, from 1 MiB to 32 GiB.
_INTERVALS = 16
_LEAST_SEGMENT_MIB = 11
# They concern the host's memory, locks, CUDA graphs or the way in which running out is reported.
_WITHOUT_EFFECT = frozenset(
    {
        *("pinned_use_background_threads", "pinned_max_round_threshold_mb", "pinned_max_cached_size_mb"),
        *("pinned_use_cuda_host_register", "pinned_use_hip_host_register", "pinned_num_register_threads"),
        *("pinned_reserve_segment_size_mb", "pinned_free_catch_all", "release_lock_on_cudamalloc"),
        *("release_lock_on_hipmalloc", "graph_capture_record_stream_reuse", "throw_on_cudamalloc_oom"),
    }
)
_OPTION = re.compile(r"([^:,\[\]]+):(\[[^\[\]]*\]|[^:,\[\]]+)(?:,|$)")
# As in C, a number may be followed by anything.
_INTEGER, _REAL = re.compile(r"\+?[0-9]{1,19}"), re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


@dataclass(frozen=True)
class AllocatorSettings:
    """Sizes are in bytes. The defaults are PyTorch's."""

    expandable_segments: bool = False
    # The segment for requests of 1 to 10 MiB, and the page of an expandable segment.
    large_segment: int = 20 * MIB
    # A block of this size is never split. It serves only a request that is within `max_rounding` of it.
    max_split: int | None = None
    max_rounding: int = 20 * MIB
    # For each interval between powers of two, into how many sizes it is divided. 0 and 1 leave requests as they are.
    divisions: tuple[int, ...] = (0,) * _INTERVALS
    # The share of the card that may be reserved, and the share of that above which old blocks are handed back.
    fraction: float = 1.0
    collection_threshold: float = 0.0
    backend: str = "native"

    def rounded(self, nbytes: int) -> int:
        """The size of the block that a request asks for."""
        power = nbytes.bit_length() - 1
        divisions = self.divisions[min(max(power - 20, 0), _INTERVALS - 1)]
        is_divided = divisions > 1 and nbytes > GRAIN * divisions
        return round_up(nbytes, (1 << power) // divisions if is_divided else GRAIN)

    def updated(self, text: str) -> AllocatorSettings:
        """With the options of a text such as `max_split_size_mb:128`. `SpecError` where PyTorch refuses it.

        Of the earlier settings, those for splitting, rounding and collection go back to their defaults.
        """
        try:
            options = _options_in(text)
            segment = self.large_segment
            if "large_segment_size_mb" in options:
                segment = _mebibytes(options.pop("large_segment_size_mb"), _LEAST_SEGMENT_MIB * MIB)
            settings = AllocatorSettings(
                self.expandable_segments, segment, max_rounding=segment, fraction=self.fraction, backend=self.backend
            )
            for key, value in options.items():
                settings = _with_option(settings, key, value)
        except ValueError as error:
            raise SpecError(f"PyTorch refuses the allocator's settings {text!r}: {error}") from None
        return settings


def round_up(size: int, grain: int = GRAIN) -> int:
    return -(-size // grain) * grain


def text_in_environment() -> str:
    """The settings that PyTorch would read from this process's variables."""
    return next((os.environ[name] for name in VARIABLES if name in os.environ), "")


def settings_of(texts: Sequence[str] | None) -> AllocatorSettings:
    """After these texts in turn. None stands for that in this process's variables."""
    settings = AllocatorSettings()
    for text in _or_environment(texts):
        settings = settings.updated(text)
    return settings


def settings_sentences(texts: Sequence[str] | None) -> list[str]:
    """What an estimate says of the settings that it follows, and of those that it cannot."""
    settings = settings_of(texts)
    sentences = [f"The allocator's settings are {text}." for text in _or_environment(texts) if text]
    if settings.backend != "native":
        sentences.append(f"The backend {settings.backend} is not modelled, so reserved bytes are the native one's.")
    if settings.collection_threshold and settings.fraction == 1:
        sentences.append("PyTorch applies garbage_collection_threshold only under a memory fraction below 1.")
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1":
        sentences.append("PYTORCH_NO_CUDA_MEMORY_CACHING is not modelled, so reserved bytes include cached blocks.")
    return sentences


def _or_environment(texts: Sequence[str] | None) -> Sequence[str]:
    return [text_in_environment()] if texts is None else texts


def _options_in(text: str) -> dict[str, str]:
    text = "".join(text.split())
    options, position = {}, 0
    while position < len(text):
        option = _OPTION.match(text, position)
        if option is None:
            raise ValueError(f"{text[position:]!r} is not written as key:value")
        options[option[1]], position = option[2], option.end()
    return options


def _with_option(settings: AllocatorSettings, key: str, value: str) -> AllocatorSettings:
    match key:
        case "expandable_segments":
            return replace(settings, expandable_segments=_one_of(value, "True", "False") == "True")
        case "backend":
            return replace(settings, backend=_one_of(value, "native", "cudaMallocAsync"))
        case "max_split_size_mb":
            return replace(settings, max_split=_mebibytes(value, settings.large_segment))
        case "max_non_split_rounding_mb":
            return replace(settings, max_rounding=_mebibytes(value, settings.large_segment))
        case "roundup_power2_divisions":
            return replace(settings, divisions=_divisions(value))
        case "per_process_memory_fraction":
            return replace(settings, fraction=_share(value, allows_ends=True))
        case "garbage_collection_threshold":
            return replace(settings, collection_threshold=_share(value, allows_ends=False))
    if key not in _WITHOUT_EFFECT:
        raise ValueError(f"there is no key {key!r}")
    return settings


def _one_of(value: str, *choices: str) -> str:
    if value not in choices:
        raise ValueError(f"{value!r} must be {' or '.join(choices)}")
    return value


def _number(pattern: re.Pattern[str], value: str) -> str:
    number = pattern.match(value)
    if number is None:
        raise ValueError(f"{value!r} is not a number")
    return number[0]


def _mebibytes(value: str, least_bytes: int) -> int:
    nbytes = int(_number(_INTEGER, value)) * MIB
    if nbytes < least_bytes:
        raise ValueError(f"{value} must be at least {least_bytes // MIB}")
    return nbytes


def _share(value: str, allows_ends: bool) -> float:
    share = float(_number(_REAL, value))
    if not (0 < share < 1 or (allows_ends and share in (0, 1))):
        raise ValueError(f"{value} must lie between 0 and 1")
    return share


def _power_of_two(value: str, allows_zero: bool = False) -> int:
    number = int(_number(_INTEGER, value))
    if number.bit_count() != 1 and not (allows_zero and number == 0):
        raise ValueError(f"{value} must be a power of two")
    return number


def _divisions(value: str) -> tuple[int, ...]:
    """One count for all sizes, or a list such as `[64:8,256:4,>:1]` by the MiB at which an interval starts.

    The first entry holds for smaller sizes too, and `>` for those above the entry before it.
    """
    if not value.startswith("["):
        return (_power_of_two(value),) * _INTERVALS
    divisions, last = [0] * _INTERVALS, None
    for start, text in _options_in(value[1:-1]).items():
        count = _power_of_two(text, allows_zero=True)
        if start == ">":
            covered = range((last or 0) + 1, _INTERVALS)
        else:
            interval = min(_power_of_two(start).bit_length() - 1, _INTERVALS - 1)
            covered, last = range(0 if last is None else interval, interval + 1), interval
        for position in covered:
            divisions[position] = count
    return tuple(divisions)
