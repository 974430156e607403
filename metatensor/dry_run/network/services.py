"""Keeping trackers and uploads to the Hugging Face Hub working, though none of their requests is sent.

The guard and the relay are what keeps a dry run from publishing. Without this, these libraries would fail on the
relay's empty answers, or wait for their servers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any

from ...runtime.locations import package_of
from ...runtime.patching import replace
from ..hooks import when_imported
from ..scratch import Scratch
from .requests import Handling, note_withheld

_Function = Callable[..., Any]
# The packages of the trackers that are switched off or kept local.
_TRACKERS = ("wandb", "mlflow", "comet_ml", "neptune", "clearml", "swanlab")
# The methods of `HfApi` that hash or read their files, or whose answer has to be a real one.
_UPLOADS = (
    *("create_repo", "create_branch", "create_commit", "create_pull_request", "preupload_lfs_files"),
    *("upload_file", "upload_folder", "upload_large_folder"),
)


def variables(temporary: Path) -> dict[str, str]:
    """The environment in which trackers record nothing or send nothing, each by its documented way."""
    return {
        "WANDB_MODE": "disabled",
        "COMET_START_ONLINE": "0",
        "COMET_MODE": "offline",
        "NEPTUNE_MODE": "debug",
        "CLEARML_OFFLINE_MODE": "1",
        "SWANLAB_MODE": "disabled",
        "MLFLOW_TRACKING_URI": _local_mlflow_store(temporary),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        # Xet's client is compiled, and so has no network.
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_ENABLE_HF_TRANSFER": "0",
    }


def _local_mlflow_store(temporary: Path) -> str:
    return (temporary / "mlruns").as_uri()


def switched_off_in(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """The tracker that an error came through, if any."""
    packages = [package_of(frame) for frame, _ in frames]
    return packages[-1] if packages and packages[-1] in _TRACKERS else None


def install(scratch: Scratch, on_request: Callable[[], None]) -> None:
    """Overrule the arguments that would win over `variables`, and answer the Hub's uploads."""

    def local_store(original: _Function, /, *args: Any, **kwargs: Any) -> Any:
        return original(_local_mlflow_store(scratch.temporary))

    for stores in "mlflow.tracking._tracking_service.utils", "mlflow.tracking._model_registry.utils":
        when_imported(stores, lambda module: replace(module, "_get_store", local_store))
    when_imported("wandb", _disable_wandb)
    hub = _Hub(scratch, on_request)
    when_imported("huggingface_hub.hf_api", hub.skip_uploads)
    when_imported("huggingface_hub.file_download", hub.change_downloads)


def _disable_wandb(module: Any) -> None:
    replace(module, "init", lambda original, *args, **kwargs: original(*args, **kwargs | {"mode": "disabled"}))
    module.login = lambda *_, **__: True


class _Hub:
    def __init__(self, scratch: Scratch, on_request: Callable[[], None]) -> None:
        self._scratch, self._on_request = scratch, on_request
        # The repositories that the script believes it has made.
        self._created: set[str] = set()

    def skip_uploads(self, module: Any) -> None:
        def skipped(original: _Function, api: Any, *args: Any, **kwargs: Any) -> Any:
            name = kwargs.get("repo_id") or args[0]
            note_withheld(self._scratch, Handling.ANSWERED, f"{original.__name__} {api.endpoint}/{name}")
            self._on_request()
            if original.__name__ != "create_repo":
                return SimpleNamespace(commit_url="", oid="", pr_url=None, done=lambda: True, result=lambda: None)
            created = module.RepoUrl(f"{api.endpoint}/{name if '/' in name else f'user/{name}'}", api.endpoint)
            self._created.add(created.repo_id)
            return created

        for name in _UPLOADS:
            with suppress(AttributeError):
                replace(module.HfApi, name, skipped)
                setattr(module, name, getattr(module.api, name))

    def change_downloads(self, module: Any) -> None:
        from huggingface_hub import errors

        def download(original: _Function, /, repo_id: str, *args: Any, **kwargs: Any) -> Any:
            """`push_to_hub` looks for a model card in the repository that it has just made."""
            try:
                return original(repo_id, *args, **kwargs)
            except errors.HfHubHTTPError as error:
                if repo_id in self._created:
                    raise errors.LocalEntryNotFoundError(str(error)) from None
                raise

        replace(module, "hf_hub_download", download)
        # What the relay sends in place of weights is shorter than the Hub has said.
        replace(
            module, "http_get", lambda original, *args, **kwargs: original(*args, **kwargs | {"expected_size": None})
        )
