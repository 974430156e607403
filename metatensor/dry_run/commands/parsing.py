"""Reading a command line: its variables, Python's own flags, and the program that it runs."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from ...symbolic import SpecError
from ...workloads.model import TargetError
from ..request import ScriptRequest
from .deepspeed import read_deepspeed

_VARIABLE = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_PYTHON = re.compile(r"python[\d.]*t?")
_PYTHON_FLAG = re.compile(r"-([bBdEiIOPqRsSuvx]*)(?:([cmWX])(.*))?", re.DOTALL)
_LAUNCHERS = re.compile(
    r"torchrun|accelerate(-launch|\.commands\.(launch|accelerate_cli))?|torch\.distributed\.(run|launch)"
)
_DEEPSPEED = ("deepspeed", "ds", "deepspeed.launcher.runner")
_SHELL_SUFFIXES = (".sh", ".bash", ".zsh", ".slurm", ".sbatch")


def is_launcher(request: ScriptRequest) -> bool:
    """Whether the program does nothing but start another."""
    is_installed = request.is_module or request.entry_point is not None
    return is_installed and _LAUNCHERS.fullmatch(os.path.basename(request.script)) is not None


def names_a_launcher(words: Sequence[str]) -> bool:
    """Whether a command line starts with a launcher, or with a Python that runs one as a module."""
    program, *rest = [word for word in words if not _VARIABLE.fullmatch(word)] or [""]
    name = os.path.basename(program)
    if _PYTHON.fullmatch(name) and "-m" in rest[:-1]:
        name = rest[rest.index("-m") + 1]
    return name in _DEEPSPEED or _LAUNCHERS.fullmatch(name) is not None


def with_command(request: ScriptRequest, command: Sequence[str]) -> ScriptRequest:
    """Return the request with the program, the arguments and the variables of a command line."""
    words, variables = list(command), dict(request.variables)
    if words[:1] == ["env"]:
        del words[0]
    while words and not os.path.isfile(words[0]) and (assignment := _VARIABLE.fullmatch(words[0])):
        variables[assignment[1]] = assignment[2]
        del words[0]
    if not words:
        raise SpecError("the command names no program; write what you would type, as in: python train.py")
    if "CUDA_VISIBLE_DEVICES" in variables:
        request = replace(request, gpus=len(variables["CUDA_VISIBLE_DEVICES"].split(",")))
    request = replace(request, variables=variables, is_module=False, entry_point=None, code=None)
    program, *arguments = words
    if _PYTHON.fullmatch(os.path.basename(program)):
        _require_this_python(program, f"{program} is")
        return with_python_arguments(request, arguments)
    if os.path.basename(program) in _DEEPSPEED:
        return with_command(*read_deepspeed(request, arguments))
    return _with_program(replace(request, arguments=tuple(arguments)), program)


def with_python_arguments(request: ScriptRequest, arguments: Sequence[str]) -> ScriptRequest:
    """As `with_command`, for what follows `python`. Flags that change what a script does become variables."""
    words, variables, is_module = list(arguments), dict(request.variables), False
    while words and words[0].startswith("-") and not is_module:
        word = words.pop(0)
        if (flag := _PYTHON_FLAG.fullmatch(word)) is None:
            raise SpecError(f"python has no flag {word} that runs a script")
        letters, option, value = flag.groups()
        if word == "-":
            raise SpecError("python - is not supported; put the code in a file")
        if "O" in letters:
            variables["PYTHONOPTIMIZE"] = str(letters.count("O"))
        if option and not value and words:
            value = words.pop(0)
        if option == "c":
            if not value:
                raise SpecError("the command has no code after python -c")
            return replace(
                request, script="-c", code=value, arguments=tuple(words), is_module=False, variables=variables
            )
        if option == "W":
            variables["PYTHONWARNINGS"] = ",".join(filter(None, [variables.get("PYTHONWARNINGS"), value]))
        if is_module := option == "m" and bool(value):
            words.insert(0, value)
    if not words:
        raise SpecError("the command names no script after python")
    script, *rest = words
    request = replace(request, script=script, arguments=tuple(rest), is_module=is_module, variables=variables)
    if is_module and script in _DEEPSPEED:
        return with_command(*read_deepspeed(request, rest))
    if not is_module and not os.path.isfile(script):
        raise TargetError(f"there is no script {script}; for a module, write -m {script}")
    return request


def _with_program(request: ScriptRequest, program: str) -> ScriptRequest:
    """The program is a script, a notebook, or a command that a package has installed."""
    path = program if os.path.isfile(program) else shutil.which(program)
    if path is not None and not path.endswith((".py", ".ipynb")):
        _require_python_program(path)
    installed = os.path.join(sysconfig.get_path("scripts"), os.path.basename(program))
    is_local_file = path == program and os.path.realpath(program) != os.path.realpath(installed)
    if not is_local_file:
        for entry in metadata.entry_points(group="console_scripts", name=os.path.basename(program)):
            return replace(request, script=path or installed, entry_point=entry.value)
    if path is None:
        raise TargetError(f"there is no script {program}, nor such a command; for a module, write -m {program}")
    return replace(request, script=path)


def _require_python_program(path: str) -> None:
    try:
        with open(path, "rb") as file:
            start = file.read(1024).decode(errors="replace")
    except OSError as error:
        raise TargetError(f"cannot read {path}: {error.strerror}") from error
    # Where an interpreter's path is too long for the first line, installers have a shell execute it in the second.
    header = re.match(r"#!(?:/bin/sh\n'''exec')?(.*)", start)
    try:
        words = shlex.split(header[1]) if header else []
    except ValueError:
        words = []
    python = next((word for word in words if _PYTHON.fullmatch(os.path.basename(word))), None)
    if python is None and (header or "\0" in start or path.endswith(_SHELL_SUFFIXES)):
        raise TargetError(
            f"{path} is a shell script or another program that is not Python; "
            "give dry-run the line that it runs in the end, as in: torchrun --nproc-per-node 8 train.py"
        )
    # A first line such as `/usr/bin/env python` belongs to no environment.
    if python is not None and python == words[0]:
        _require_this_python(python, f"{path} runs {python},")


def _require_this_python(program: str, subject: str) -> None:
    """The script runs in our own interpreter, where another environment's libraries would be missing or differ."""
    path = shutil.which(program)
    if path is None and os.sep in program:
        raise TargetError(f"there is no {program}")
    if path is not None and _environment_of(path) != _environment_of(sys.executable):
        raise TargetError(
            f"{subject} the Python of another environment ({path}) than metatensor's ({sys.executable}); "
            f"install metatensor there, and run: {path} -m metatensor dry-run ..."
        )


def _environment_of(python: str) -> Path:
    """Return the folder of an interpreter's virtual environment, or else the interpreter itself."""
    root = Path(python).absolute().parent.resolve().parent
    return root if (root / "pyvenv.cfg").is_file() else Path(python).resolve()
