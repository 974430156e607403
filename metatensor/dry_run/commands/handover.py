"""Noticing that a program starts ranks, and having the dry run begin again with those."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from ... import torch_private
from ...runtime.patching import answer_with, replace
from ..hooks import when_imported
from ..request import Handover, ScriptRequest
from ..scratch import Journal
from .parsing import names_a_launcher

_LIGHTNING = {
    "lightning.pytorch.trainer.trainer": "Trainer",
    "pytorch_lightning.trainer.trainer": "Trainer",
    "lightning.fabric.fabric": "Fabric",
    "lightning_fabric.fabric": "Fabric",
}
_FORKING_STRATEGIES = ("spawn", "fork", "notebook")
_USUAL_PORT = 29500


class Launchers:
    """Patches the places where torchrun, accelerate, Lightning or the script itself would start processes."""

    def __init__(self, request: ScriptRequest, journal: Journal, has_called_a_model: Callable[[], bool]) -> None:
        self._request, self._journal, self._has_called_a_model = request, journal, has_called_a_model
        self._arguments, self._variables, self._folder = sys.argv[1:], dict(os.environ), os.getcwd()

    def install(self) -> None:
        when_imported("torch.distributed.launcher.api", self._patch_torchrun)
        when_imported("accelerate.commands.launch", self._patch_accelerate)
        replace(subprocess.Popen, "__init__", self._start_program)
        if self._request.world_size is None:
            for module, name in _LIGHTNING.items():
                when_imported(module, partial(self._patch_lightning, name))

    def _patch_torchrun(self, module: Any) -> None:
        replace(module.elastic_launch, "__call__", self._launch)

    def _launch(self, original: Callable[..., Any], launch: Any, /, *arguments: Any) -> Any:
        config, program = torch_private.elastic_launch_parts(launch)
        if not isinstance(program, str):
            if getattr(program, "__name__", "") != "run_script_path":
                return original(launch, *arguments)
            program = sys.executable
        self._start([program, *arguments], os.environ, config.nproc_per_node, config.max_nodes)

    def _patch_accelerate(self, module: Any) -> None:
        # No port is used, so none needs to be tried.
        answer_with(sys.modules["accelerate.utils.launch"], "is_port_in_use", False)
        if hasattr(sys.modules["accelerate.utils.launch"], "get_free_port"):
            answer_with(sys.modules["accelerate.utils.launch"], "get_free_port", _USUAL_PORT)
        replace(module, "simple_launcher", lambda _, args: self._start(*module.prepare_simple_launcher_cmd_env(args)))

    def _start_program(self, original: Callable[..., None], process: object, /, *args: Any, **options: Any) -> None:
        """Commands such as `llamafactory-cli train` run a launcher as another program."""
        words = _words_of(args[0] if args else options.get("args", ()))
        stays_in_folder = os.path.abspath(options.get("cwd") or ".") == self._folder
        if names_a_launcher(words) and stays_in_folder and not self._has_called_a_model():
            self._start(words, options.get("env") or os.environ)
        original(process, *args, **options)

    def _patch_lightning(self, name: str, module: Any) -> None:
        replace(getattr(module, name), "__init__", self._ask_for_devices)

    def _ask_for_devices(self, original: Callable[..., None], /, *args: Any, **options: Any) -> None:
        """Lightning would start the script once more for each further device."""
        ranks, gpus = _lightning_devices(options.get("devices"), self._request.gpus)
        gpus, nodes = max(gpus, self._request.gpus), options.get("num_nodes", 1)
        forks = any(word in str(options.get("strategy")) for word in _FORKING_STRATEGIES)
        if type(nodes) is int and ranks * nodes > 1 and not forks:
            self._hand_over(Handover(None, self._arguments, {}, ranks, nodes, gpus))
        if gpus > self._request.gpus:
            self._hand_over(Handover(None, self._arguments, {}, None, 1, gpus))
        original(*args, **options)

    def _start(
        self, words: Sequence[object], variables: Mapping[str, str], ranks: int | None = None, nodes: int = 1
    ) -> NoReturn:
        changed = {name: value for name, value in variables.items() if self._variables.get(name) != value}
        self._hand_over(Handover(list(map(str, words)), self._arguments, changed, ranks, nodes, self._request.gpus))

    def _hand_over(self, handover: Handover) -> NoReturn:
        self._journal.add(handover)
        os._exit(0)


def _words_of(command: Any) -> list[str]:
    if not isinstance(command, str):
        return list(map(os.fsdecode, command)) if isinstance(command, list | tuple) else []
    try:
        return shlex.split(command)
    except ValueError:
        return []


def _lightning_devices(devices: Any, available: int) -> tuple[int, int]:
    """Return the ranks on a machine that Lightning's `devices` asks for, and the GPUs that it must have for them."""
    if devices in (None, "auto", -1, "-1"):
        return available, available
    if isinstance(devices, str) and "," in devices:
        devices = [part for part in devices.split(",") if part.strip()]
    try:
        if isinstance(devices, str | int):
            return int(devices), int(devices)
        return len(devices), max(map(int, devices)) + 1
    except (TypeError, ValueError):
        # Lightning says what is wrong with it.
        return 1, 1
