"""The command line of DeepSpeed's launcher. It is read here, since the launcher itself would log in to each host."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ...symbolic import SpecError
from ..request import LOCAL_RANK, ScriptRequest

# The options of deepspeed/launcher/runner.py that do not change what a rank does.
_WITH_A_VALUE = """--master_port --master_addr --launcher --launcher_args --node_rank --min_elastic_nodes --ssh_port
    --max_elastic_nodes --enable_each_rank_log --bind_core_list --venv_script --log_level"""
_SWITCHES = "--no_ssh --no_ssh_check --force_multi --save_pid --elastic_training --bind_cores_to_rank --quiet -q"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SpecError(f"deepspeed: {message}")


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(add_help=False)
    parser.add_argument("-H", "--hostfile")
    parser.add_argument("-i", "--include", default="")
    parser.add_argument("-e", "--exclude", default="")
    parser.add_argument("--num_nodes", type=int, default=-1)
    parser.add_argument("--num_gpus", "--num_accelerators", type=int, default=-1)
    for option in _WITH_A_VALUE.split():
        parser.add_argument(option)
    for switch in "--module", "--no_python", "--no_local_rank", *_SWITCHES.split():
        parser.add_argument(switch, action="store_true")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    return parser.parse_args(arguments)


def read_deepspeed(request: ScriptRequest, arguments: Sequence[str]) -> tuple[ScriptRequest, list[str]]:
    """Return the request with the launcher's ranks, and the command line of each rank."""
    options = _parse(arguments)
    counts = _gpus_of_hosts(options, request.world_size or request.gpus)
    if len(set(counts)) != 1:
        raise SpecError("deepspeed: the command must leave each host the same number of GPUs, and at least one")
    python = [] if options.no_python else [sys.executable, *["-m"] * options.module]
    local_rank = [] if options.no_local_rank else [f"--local_rank={LOCAL_RANK}"]
    return request.with_ranks(counts[0], len(counts)), [*python, options.script, *local_rank, *options.arguments]


def _gpus_of_hosts(options: argparse.Namespace, local_gpus: int) -> list[int]:
    """Return how many GPUs each host that takes part uses."""
    slots = {"localhost": local_gpus}
    if options.hostfile is not None and Path(options.hostfile).is_file():
        listed = re.findall(r"(?m)^\s*([^#\s]+)\s+slots=(\d+)", Path(options.hostfile).read_text(errors="replace"))
        slots = {host: int(count) for host, count in listed} or slots
    if options.include:
        slots = {host: count or slots.get(host, 0) for host, count in _selection(options.include).items()}
    for host, count in _selection(options.exclude).items():
        slots[host] = slots.get(host, 0) - count if count else 0
    counts = [options.num_gpus if options.num_gpus > 0 else count for count in slots.values() if count > 0]
    # The hosts may be listed in a file that only the cluster has.
    return counts if options.num_nodes <= 0 else (counts * options.num_nodes)[: options.num_nodes]


def _selection(text: str) -> dict[str, int]:
    """Count the slots that text such as `worker-0@worker-1:0,2` names of each host. 0 stands for all."""
    parts = [part.partition(":") for part in text.split("@") if part]
    return {host: len(set(slots.split(","))) if slots else 0 for host, _, slots in parts}
