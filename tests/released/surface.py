"""What the manual shows of the package, as data: names, parameters, flags, JSON keys and exit statuses.

At a release, `python -m tests.released.surface > tests/released/surface.json` pins what that release has.
"""

import contextlib
import importlib
import inspect
import json
import re
import tempfile
from pathlib import Path

import numpy as np
from click.testing import CliRunner

import metatensor as mt
from metatensor.cli import main
from metatensor.torch import fake_mode

MODULES = [
    "metatensor",
    "metatensor.executors",
    "metatensor.fft",
    "metatensor.functional",
    "metatensor.linalg",
    "metatensor.numpy",
    "metatensor.rules",
    "metatensor.testing",
    "metatensor.torch",
    "metatensor.workloads",
]
# Users get these from functions. Their constructors take internal types.
NOT_CONSTRUCTED = {
    *("metatensor.Memory", "metatensor.Program", "metatensor.Report", "metatensor.Shapes"),
    *("metatensor.workloads.Option", "metatensor.workloads.Plan"),
}
# The manual says of these that they have PyTorch's names, without listing them all.
LIKE_PYTORCH = {f"metatensor{name}" for name in ("", ".fft", ".functional", ".linalg", ".MetaTensor", ".Wrapper")}
# Members that the manual does not show, though it has their names in another sense.
INTERNAL = re.compile(
    r".*Error\..*|finding\.args|.*\.(count|index)|gap\.pinned|metatensor\.Dim\.(?!name).*"
    r"|metatensor\.Layout\.(memo|symbols|replace)"
    r"|program\.(layout_choices|paths)"
)
ROOT = Path(__file__).parents[2]
# These pages are for those who change the package.
NOT_FOR_USERS = ("architecture.md", "file-format.md")
MODELS = """
import torch
def net(): return torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Flatten(0), torch.nn.Unflatten(0, (8, -1)))
def double(x): return torch.relu(x) * 2
def loop(x): return [torch.relu(row) for row in x]
def guarded(x):
    assert not x.isnan().any()
    return x
"""
NET = "models.py:net --input f32[n,8]"
COMMANDS = [
    f"check {NET} --summary",
    "check models.py:net --input f32[n,7]",
    "check models.py:loop --input f32[n]",
    "check models.py:guarded --input f32[n]",
    "check models.py:missing",
    f"memory {NET}",
    f"memory {NET} --set n=3",
    f"memory {NET} --set n=4 --budget 1",
    f"memory {NET} --train --fit n --gpu t4",
    "trace models.py:double --input f32[n] -o double.mtp",
    "run double.mtp --input x.npy -o out.npz",
    "ops",
]
# The keys of these objects are the user's own names.
NAMED_BY_THE_USER = {"inputs", "outputs", "sizes", "counterexample", "nearest", "by_module", "by_device", "fit"}


def parameters_of(item):
    """Each parameter as `[name, kind, default]`, or None if there is no signature."""
    try:
        parameters = inspect.signature(item).parameters.values()
    except (TypeError, ValueError):
        return None
    return [[each.name, each.kind.name, shown_default(each.default)] for each in parameters]


def shown_default(default):
    if default is inspect.Parameter.empty:
        return None
    return repr(default) if isinstance(default, int | float | str | tuple | None) else "an object"


def members_of(prefix, item):
    found = {}
    for name in dir(item):
        path = f"{prefix}.{name}"
        if not name.startswith("_"):
            member = inspect.getattr_static(item, name, None)
            is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
            found[path] = parameters_of(getattr(item, name)) if is_method else None
    return found


def results():
    """One object of each kind that the API returns."""

    def fold(x):
        return (x @ x.new_ones(4, 4)).view(-1, 8)

    report = mt.check(fold, mt.spec("f32[n, 4]"))
    memory = mt.estimate_memory(fold, mt.spec("f32[n, 4]@cuda"))
    with fake_mode() as mode:
        pass
    return {
        "program": report.program,
        "report": report,
        "requirement": report.requirements[0],
        "finding": mt.check(fold, mt.spec("f32[n, 3]")).errors[0],
        "gap": mt.check(list, mt.spec("f32[n]")).undecided[0],
        "memory": memory,
        "breakdown": memory.at(n=2),
        "largest_tensor": memory.at(n=2).largest_tensors()[0],
        "overhead": memory.at(n=2).overheads[0],
        "usage": memory.at(n=2).allocator(),
        "fake_mode": mode,
    }


def python_api():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            path, item = f"{module.__name__}.{name}", getattr(module, name)
            is_called = (inspect.isfunction(item) or inspect.isclass(item)) and path not in NOT_CONSTRUCTED
            # Users catch errors, and do not make them.
            found[path] = parameters_of(item) if is_called and not name.endswith("Error") else None
            if inspect.isclass(item) and item not in (mt.Program, mt.Report, mt.Memory):
                found |= members_of(f"metatensor.{name}", item)
    for name, item in results().items():
        found |= members_of(name, item)
    return found


def shown_in_manual(api):
    """Those entries of `python_api()` that README.md or docs/ name."""
    pages = [ROOT / "README.md", *(page for page in ROOT.glob("docs/*.md") if page.name not in NOT_FOR_USERS)]
    words = {word for page in pages for word in re.findall(r"\w+", page.read_text())}

    def is_shown(path):
        owner, _, name = path.rpartition(".")
        return (owner in LIKE_PYTORCH or name in words) and not INTERNAL.fullmatch(path)

    return {path: parameters for path, parameters in api.items() if is_shown(path)}


def error_bases():
    errors = [getattr(mt, name) for name in mt.__all__ if name.endswith("Error")]
    return {each.__name__: [base.__name__ for base in each.__mro__] for each in errors}


def flags():
    found = {}
    for name, command in main.commands.items():
        # The name of a positional argument is never typed.
        for parameter in (parameter for parameter in command.params if parameter.param_type_name == "option"):
            takes = "nothing" if getattr(parameter, "is_flag", False) else "many" if parameter.multiple else "one"
            for flag in parameter.opts:
                found[f"{name} {flag}"] = [takes, *getattr(parameter.type, "choices", ())]
    return found


def json_keys(data, prefix=""):
    if isinstance(data, list):
        return {key for item in data for key in json_keys(item, prefix)}
    if not isinstance(data, dict):
        return set()
    found = {prefix + key for key in data}
    for key in data.keys() - NAMED_BY_THE_USER:
        found |= json_keys(data[key], f"{prefix}{key}.")
    return found


def command_results():
    found = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("models.py").write_text(MODELS)
        np.save("x.npy", np.ones(3, "float32"))
        for command in COMMANDS:
            result = CliRunner().invoke(main, [*command.split(), "--json"], catch_exceptions=False)
            data = json.loads(result.stdout)
            error_type = data.get("type") if isinstance(data, dict) else None
            found[command] = {"status": result.exit_code, "error": error_type, "keys": sorted(json_keys(data))}
    return found


def operator_names():
    return [row["name"] for row in json.loads(CliRunner().invoke(main, ["ops", "--json"]).stdout)]


if __name__ == "__main__":
    tables = {
        "python": shown_in_manual(python_api()),
        "errors": error_bases(),
        "flags": flags(),
        "commands": command_results(),
    }
    # One line for each entry, so that a diff shows what a release adds.
    sections = [
        f'"{title}": {{\n' + ",\n".join(f"{json.dumps(key)}: {json.dumps(each)}" for key, each in table.items()) + "\n}"
        for title, table in tables.items()
    ]
    print("{" + ",\n".join([*sections, f'"operators": {json.dumps(operator_names())}']) + "}")
