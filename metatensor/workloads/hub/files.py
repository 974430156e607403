"""Reading the small files of an `hf:` target, from a folder or from the Hugging Face Hub."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...runtime.tracebacks import with_causes
from ..model import TargetError

Settings = dict[str, Any]
PIPELINE_INDEX, ADAPTER_CONFIG = "model_index.json", "adapter_config.json"
_FLOAT_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class Repository:
    """A local folder or a repository of the Hub, or a subfolder of one."""

    name: str
    is_local: bool
    subfolder: str = ""
    revision: str | None = None
    config_name: str = "config.json"

    @classmethod
    def named(cls, source: str, revision: str | None) -> Repository:
        """From a path, `owner/name` or `owner/name/subfolder`."""
        path = Path(source).expanduser()
        if not (path.exists() or source.endswith(".json") or source.startswith((".", "/", "~"))):
            parts = source.split("/")
            return cls("/".join(parts[:2]), False, "/".join(parts[2:]), revision)
        if revision:
            raise TargetError(f"--revision goes with an ID on the Hub, but {source} is a local path")
        return cls(str(path), True) if path.is_dir() else cls(str(path.parent), True, config_name=path.name)

    def __str__(self) -> str:
        return f"{self.name}/{self.subfolder}" if self.subfolder else self.name

    @property
    def config_path(self) -> str:
        return str(Path(str(self), self.config_name))

    def below(self, subfolder: str) -> Repository:
        return replace(self, subfolder=f"{self.subfolder}/{subfolder}".lstrip("/"), config_name="config.json")

    def read(self, name: str) -> Settings | None:
        """The object in a JSON file, or None if there is no such file."""
        settings = self._parsed(name)
        _note(Reading(self, name, json.dumps(settings)))
        return settings

    def _parsed(self, name: str) -> Settings | None:
        file = Path(self.name, self.subfolder, name) if self.is_local else self._downloaded(name)
        if file is None or not file.is_file():
            return None
        try:
            # From bytes, so that a byte order mark is accepted.
            settings = json.loads(file.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise TargetError(f"cannot read the config {file}: {error}") from error
        if not isinstance(settings, dict):
            raise TargetError(f"cannot read the config {file}: it is not a JSON object")
        return settings

    def _downloaded(self, name: str) -> Path | None:
        import huggingface_hub
        from huggingface_hub import errors

        # Looking the config up has told the Hub's cache the commit, and a commit's other files never change.
        if name != self.config_name and (known := self._in_hub_cache(name)) is not None:
            return Path(known) if isinstance(known, str) else None
        try:
            return Path(
                huggingface_hub.hf_hub_download(
                    self.name, name, subfolder=self.subfolder or None, revision=self.revision
                )
            )
        except Exception as error:
            if type(error).__name__ in ("RemoteEntryNotFoundError", "EntryNotFoundError"):
                return None
            # A mirror answers 404 without the header by which the Hub says what is missing.
            if type(error.__cause__) is errors.HfHubHTTPError and _statuses(error) == {404}:
                return None
            is_offline = isinstance(error, errors.LocalEntryNotFoundError) and not _statuses(error)
            # Offline, the copy in the cache is the repository, as it is for `from_pretrained`.
            if is_offline and any(map(self._in_hub_cache, ("config.json", PIPELINE_INDEX, ADAPTER_CONFIG))):
                return None
            raise TargetError(self._why_unreadable(error)) from error

    def _in_hub_cache(self, name: str) -> object:
        """A file's path, a marker if the file is known not to exist, or None if nothing is known."""
        import huggingface_hub

        file = f"{self.subfolder}/{name}".lstrip("/")
        with suppress(OSError, ValueError):
            return huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        return None

    def holds_gguf(self) -> bool:
        """Whether any of its files is in that format. False if they cannot be listed."""
        if self.is_local:
            return any(Path(self.name, self.subfolder).glob("*.gguf"))
        import huggingface_hub

        # This only improves a message, and the client's errors have no common base.
        with suppress(Exception):
            files = huggingface_hub.list_repo_files(self.name, revision=self.revision)
            return any(file.endswith(".gguf") for file in files)
        return False

    def _why_unreadable(self, error: Exception) -> str:
        from huggingface_hub import errors

        log_in = "log in with `hf auth login`, or set HF_TOKEN"
        causes = with_causes(error)
        if any(isinstance(each, errors.GatedRepoError) for each in causes):
            return (
                f"{self.name} is a gated repository: ask for access on its page on the Hub, then {log_in}. "
                "Only its config.json is needed, so hf:PATH of a copy works too"
            )
        if any(isinstance(each, errors.RevisionNotFoundError) for each in causes):
            return f"{self.name} has no branch, tag or commit {self.revision!r}"
        if any(isinstance(each, errors.RepositoryNotFoundError) for each in causes) or _statuses(error) & {401, 403}:
            return (
                f"{self.name} is neither a local path nor a repository that you may read. "
                f"If it is private or gated, {log_in}"
            )
        return f"cannot read the config of {str(self)!r}: {reason(error)}"

    def dtype_of_weights(self) -> str | None:
        """That of the first float in the checkpoint, which `from_pretrained` takes if the config names none."""
        dtype = self._dtype_in_checkpoint()
        _note(Reading(self, None, json.dumps(dtype)))
        return dtype

    def _dtype_in_checkpoint(self) -> str | None:
        import safetensors

        if not self.is_local:
            return self._dtype_on_hub()
        files = sorted(Path(self.name, self.subfolder).glob("model*.safetensors"))
        with suppress(OSError, safetensors.SafetensorError):
            for file in files[:1]:
                with safetensors.safe_open(file, "np") as opened:
                    names = opened.keys()
                    dtypes = (opened.get_slice(name).get_dtype() for name in names)
                    return next((_FLOAT_DTYPES[each] for each in dtypes if each in _FLOAT_DTYPES), None)
        return None

    def _dtype_on_hub(self) -> str | None:
        """Return the commonest float in the Hub's summary of the checkpoint, which covers no subfolder."""
        import huggingface_hub

        # Offline there is no summary, and the client's errors have no common base.
        with suppress(Exception):
            info: Any = huggingface_hub.model_info(self.name, revision=self.revision, expand=["safetensors"])
            counts = {} if self.subfolder else info.safetensors.parameters
            return _FLOAT_DTYPES[max(counts.keys() & _FLOAT_DTYPES, key=counts.__getitem__)]
        return None


@dataclass(frozen=True)
class Reading:
    """What a repository's `file` held, as JSON. With no file, it is the dtype of the weights."""

    repository: Repository
    file: str | None
    answer: str

    def still_holds(self) -> bool:
        try:
            now = self.repository.dtype_of_weights() if self.file is None else self.repository.read(self.file)
        except TargetError:
            return False
        return json.dumps(now) == self.answer


_readings: ContextVar[list[Reading] | None] = ContextVar("readings", default=None)


@contextmanager
def noting_readings() -> Iterator[list[Reading]]:
    """Yields a list that gets all that is read from any repository in the block."""
    readings: list[Reading] = []
    token = _readings.set(readings)
    try:
        yield readings
    finally:
        _readings.reset(token)


def _note(reading: Reading) -> None:
    if (readings := _readings.get()) is not None:
        readings.append(reading)


def _statuses(error: Exception) -> set[int]:
    """The HTTP statuses among an error's causes."""
    responses = [getattr(cause, "response", None) for cause in with_causes(error)]
    return {response.status_code for response in responses if response is not None}


def reason(error: Exception) -> str:
    """The first paragraph on one line. A failed validation names the field first, and its reason on the next line."""
    paragraph = " ".join(str(error).strip().partition("\n\n")[0].split())
    return paragraph if isinstance(error, OSError | ValueError) else f"{type(error).__name__}: {paragraph}"
