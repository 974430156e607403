"""Finding the model that a command names."""

from __future__ import annotations

import ast
import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import is_dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeGuard

from ..api.frontends import FRONTENDS
from ..core.cards import chosen_card
from ..graph.io.container import is_program_file
from ..runtime.locations import location_of_error
from ..runtime.missing_packages import StandIns, standing_in
from ..symbolic import UndecidedError
from ..tracing.frontend import marked_frontend
from .hub.target import hub_target
from .importing import import_source, is_file
from .model import HubOptions, Target, TargetError
from .references import ArgumentReader, Reference, look_up, read_reference

if TYPE_CHECKING:
    import torch


def is_saved(text: str) -> bool:
    """Whether a target names a saved program."""
    return text.endswith(".mtp") or is_program_file(text)


def _failure(what: str, error: BaseException) -> TargetError:
    where = location_of_error(error).with_source() if not isinstance(error, SyntaxError) else ""
    return TargetError(f"{what}: {type(error).__name__}: {error}\n  {where}".rstrip())


def _imported(source: str, assume: Callable[[str], None]) -> tuple[ModuleType, bool]:
    """Return what `import_source` does, or raise `TargetError`. `assume` hears if the file had to do without a card."""
    if is_file(source) and not Path(source).is_file():
        raise TargetError(f"there is no file {source}")
    try:
        return _imported_with_card(source, assume) if chosen_card() and find_spec("torch") else import_source(source)
    except (Exception, SystemExit) as error:
        raise _failure(f"{source} cannot be imported", error) from error


def _imported_with_card(source: str, assume: Callable[[str], None]) -> tuple[ModuleType, bool]:
    from ..torch.engine.missing_hardware import missing_hardware
    from ..torch.trace.card_on_import import card_on_import

    try:
        with card_on_import():
            return import_source(source)
    except Exception as error:
        if not isinstance(error, UndecidedError) and missing_hardware(error) is None:
            raise
        place = location_of_error(error).position
    assume(f"On import, {place} needs a real GPU, so {source} was told of none. A device that it picked is the CPU.")
    return import_source(source)


def _libraries_of(module: ModuleType) -> set[str]:
    homes = [
        member.__name__ if isinstance(member, ModuleType) else getattr(member, "__module__", None)
        for member in vars(module).values()
    ]
    return {home.partition(".")[0] for home in homes if isinstance(home, str)}


def required_parameters(function: Callable[..., Any]) -> list[str]:
    """The names of a function's parameters that have no default."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ["its inputs"]
    return [
        param.name
        for param in parameters
        if param.default is param.empty and param.kind not in (param.VAR_POSITIONAL, param.VAR_KEYWORD)
    ]


@contextmanager
def _without_our_arguments(source: str) -> Iterator[None]:
    """Hide our command line, since a script may parse its arguments when it is imported."""
    ours, sys.argv = sys.argv, [source]
    try:
        yield
    finally:
        sys.argv = ours


def _without_allocating() -> AbstractContextManager[object]:
    if "torch" not in sys.modules:
        return nullcontext()
    from ..torch import fake_mode

    return fake_mode()


def _example_value(model: type, parameter: str) -> str:
    """`Config()` for a parameter that is annotated with a dataclass, and else an ellipsis."""
    kind = inspect.signature(model).parameters[parameter].annotation
    kind = getattr(sys.modules.get(model.__module__), kind, None) if isinstance(kind, str) else kind
    if not (inspect.isclass(kind) and is_dataclass(kind)):
        return "..."
    return f"{kind.__name__}({', '.join(f'{field}=...' for field in required_parameters(kind))})"


def _built(found: Any, name: str, has_inputs: bool) -> Any:
    """Call a class or a factory without arguments and with fake weights. Return anything else as it is."""
    required = required_parameters(found) if inspect.isclass(found) or inspect.isfunction(found) else ["self"]
    if inspect.isclass(found) and required:
        example = ", ".join(f"{parameter}={_example_value(found, parameter)}" for parameter in required)
        raise TargetError(
            f"{name} needs the arguments {', '.join(required)}; write the target as '...:{name}({example})'"
        )
    takes_inputs = inspect.isfunction(found) and has_inputs and found.__code__.co_flags & inspect.CO_VARARGS
    if required or takes_inputs:
        return found
    try:
        with _without_allocating():
            made = found()
    except (Exception, SystemExit) as error:
        if has_inputs or inspect.isclass(found):
            raise _failure(f"{name}() failed", error) from error
        return found
    return made if callable(made) else found


def _found(module: ModuleType, reference: Reference, has_inputs: bool) -> Any:
    """What the reference names, built if it is a class or a factory."""
    found, name = look_up(module, reference.name, reference.source), reference.name
    owner_name, _, member = name.rpartition(".")
    owner = look_up(module, owner_name, reference.source) if owner_name else None
    if reference.call is not None:
        try:
            with _without_allocating():
                args, kwargs = ArgumentReader(module, reference.source).of_target(reference)
                found = found(*args, **kwargs)
        except TargetError:
            raise
        except (Exception, SystemExit) as error:
            raise _failure(f"{ast.unparse(reference.call)} failed", error) from error
        if reference.attributes:
            found = look_up(found, ".".join(reference.attributes), name)
    elif inspect.isclass(owner) and inspect.isfunction(inspect.getattr_static(owner, member)):
        # `Net.encode` is `Net().encode`.
        found = getattr(_built(owner, owner_name, has_inputs), member)
    elif callable(found):
        found = _built(found, name, has_inputs)
    if not callable(found):
        raise TargetError(f"{name} gives a {type(found).__name__}, not a function, module or class")
    return found


def find_callable(reference: Reference, if_present: bool = False) -> Any:
    """As `load_target`, for something that goes with the target. None if it is not there, and need not be."""
    with _without_our_arguments(reference.source), standing_in(_stand_ins, lambda sentence: None):
        module, _ = _imported(reference.source, lambda sentence: None)
        if if_present and not hasattr(module, reference.name.partition(".")[0]):
            return None
        with on_default_device(_default_device(module)):
            return _found(module, reference, has_inputs=True)


def load_target(text: str, frontend: str | None, has_inputs: bool, hub: HubOptions, as_module: bool = False) -> Target:
    """The function or module behind `file.py:name`, `package.module:name` or `hf:ID`.

    A method of a module that is built for it stands in for `forward`. With `as_module`, any module's does.
    """
    if text.startswith("hf:"):
        return hub_target(text.removeprefix("hf:"), replace(hub, has_inputs=has_inputs))
    if text.lower().endswith(".pt2"):
        from .exported_target import exported_target

        return exported_target(text)
    reference = read_reference(text)
    fallbacks: list[str] = []
    with _without_our_arguments(reference.source), standing_in(_stand_ins, fallbacks.append):
        module, is_kept = _imported(reference.source, fallbacks.append)
        with on_default_device(device := _default_device(module)):
            found = _found(module, reference, has_inputs)
    target = _target_of(found, module, reference, frontend, as_module, is_kept and reference.call is None)
    return replace(target, assumptions=[*dict.fromkeys(fallbacks)], default_device=device)


def _default_device(module: ModuleType) -> str | None:
    if not (chosen_card() and "torch" in sys.modules):
        return None
    from ..torch.trace.card_on_import import default_device_of

    return default_device_of(module)


def on_default_device(device: str | None) -> AbstractContextManager[object]:
    """A block in which PyTorch makes new tensors on this device. None changes nothing."""
    if device is None:
        return nullcontext()
    from ..torch.trace.state_restoration import default_device

    return default_device(device)


def _stand_ins() -> StandIns:
    from ..torch.kernels import stand_ins

    return stand_ins


def _target_of(
    found: Any, module: ModuleType, reference: Reference, frontend: str | None, as_module: bool, is_shared: bool
) -> Target:
    owner = getattr(found, "__self__", None)
    is_built = inspect.isclass(look_up(module, reference.name.partition(".")[0], "")) or reference.call is not None
    if is_torch_module(owner) and (as_module or is_built):
        from ..torch.steps.methods import entered_by

        return Target(entered_by(copy_sharing_weights(owner) if is_shared else owner, found.__name__), is_method=True)
    if is_torch_module(found):
        # A package is imported only once, and a plan changes its module in many ways.
        return Target(copy_sharing_weights(found) if is_shared else found)
    if frontend is None and marked_frontend(found) is None:
        frontend = _frontend_of(_libraries_of(module))
    return Target(found if frontend in (None, "meta") else FRONTENDS[frontend]().mark(found))


def _frontend_of(libraries: set[str]) -> str | None:
    """The front end for the libraries that the target's file imports. Code for MetaTensors often imports NumPy too."""
    if "torch" in libraries:
        return "torch"
    return "numpy" if "numpy" in libraries and "metatensor" not in libraries else None


def copy_sharing_weights(model: torch.nn.Module) -> torch.nn.Module:
    """A copy that shares the weights, so that options can replace them and leave the user's module as it is."""
    try:
        return copy.deepcopy(model, {id(weight): weight for weight in (*model.parameters(), *model.buffers())})
    except Exception as error:
        raise _failure(f"{type(model).__name__} cannot be copied; name a function that builds it", error) from error


def is_torch_module(item: object) -> TypeGuard[torch.nn.Module]:
    """Whether it is an `nn.Module`, found out without loading PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(item, torch.nn.Module)
