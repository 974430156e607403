"""Compiling the script, and the libraries that run its loops, with calls of `probes.py` in them.

Each probe returns what it was given, so the code does what it did, at the same lines.
"""

from __future__ import annotations

import ast
import copy
import re
import runpy
import sys
import warnings
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

import wrapt

from ...runtime.locations import is_own_file
from ...runtime.patching import replace
from ..hooks import when_imported
from ..tensors import checks
from ..unseen import own_place
from . import probes

# What an installed module mentions if it counts steps, epochs or tokens.
_RUNS_LOOPS = re.compile(
    rb"global_step|\.backward\(|\bmax_epochs|\bbatch_idx|[sS]topping_?[cC]riteria|cumulative_length\b"
)
# A loop that counts up to a bound.
_COUNTING_WHILE = re.compile(rb"\n +while [\w.]+ <=? [^\n]*:\r?\n")
_NEVER_PROBED = ("torch.", "metatensor.", "transformers.models.", "deepspeed.")
# Of DeepSpeed's large modules, only this one decides when a step is taken.
_ALWAYS_PROBED = ("deepspeed.runtime.engine",)
# A function with such a decorator may be compiled from its bytecode, as by Numba.
_COMPILING_DECORATOR = re.compile(r"jit|vectorize|kernel|stencil|cfunc")
# The calls that a report names if the run never reached them.
_SAVES_OR_EVALUATES = re.compile(r"_?(save|generate|evaluate|validate|test|predict)(_\w+)?|eval_\w+")
_OPERATORS = {
    ast.Eq: "==",
    ast.NotEq: "==",
    ast.Lt: "<",
    ast.GtE: "<",
    ast.Gt: ">",
    ast.LtE: ">",
    ast.In: "in",
    ast.NotIn: "in",
}
_PREFIX = "_dry_run_"
# Without skipping, only the user's checks are probed.
_follows_loops = False


def install(follows_loops: bool) -> None:
    """Probe the modules that are imported from now on, and the script that `runpy` compiles."""
    global _follows_loops
    _follows_loops = follows_loops
    replace(SourceFileLoader, "get_code", _code_of_module)
    vars(runpy)["compile"] = lambda source, file, mode: compile_with_probes(source, file)
    if follows_loops:
        when_imported("tqdm.std", lambda module: replace(module.tqdm, "__iter__", _iterate_with_bar))


class _BarsItems(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """What a progress bar iterates over. PyTorch imports tqdm before anything can be probed."""

    def __iter__(self) -> Iterator[Any]:
        return probes.enumeration(self._self_site, iter(self.__wrapped__))


def _iterate_with_bar(original: Callable[[Any], Iterator[Any]], bar: Any) -> Iterator[Any]:
    if bar.iterable is not None and not isinstance(bar.iterable, _BarsItems):
        bar.iterable = _BarsItems(bar.iterable)
        bar.iterable._self_site = (
            f"{own_place(sys._getframe()).position}: a bar over {type(bar.iterable.__wrapped__).__name__}"
        )
    return original(bar)


def _code_of_module(original: Callable[..., CodeType], loader: SourceFileLoader, name: str) -> CodeType:
    if f"{name}.".startswith(_NEVER_PROBED) and name not in _ALWAYS_PROBED:
        return original(loader, name)
    source = loader.get_data(loader.path)
    is_probed = is_own_file(loader.path) or (_follows_loops and _runs_loops(source))
    return compile_with_probes(source, loader.path) if is_probed else original(loader, name)


def _runs_loops(source: bytes) -> bool:
    feeds_a_model = b"import torch" in source and (b"no_grad" in source or b" yield " in source)
    return bool(_RUNS_LOOPS.search(source) or (feeds_a_model and _COUNTING_WHILE.search(source)))


def compile_with_probes(source: bytes, file: str) -> CodeType:
    with warnings.catch_warnings():
        # A library's would show only now, since Python takes its code from a cache otherwise.
        warnings.simplefilter("default" if is_own_file(file) else "ignore")
        tree = ast.parse(source, file)
        if _follows_loops:
            _probe_with(_Prober(file), probes, tree)
        if is_own_file(file):
            _probe_with(_CheckProber(_PREFIX), checks, tree)
        code: CodeType = compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)
    return code


def _probe_with(prober: ast.NodeTransformer, module: ModuleType, tree: ast.Module) -> None:
    """Rewrite a tree so that it calls the functions of `module`."""
    prober.visit(tree)
    names = [ast.alias(name, _PREFIX + name) for name in module.__all__]
    tree.body.insert(sum(map(_must_come_first, tree.body[:8])), ast.ImportFrom(module.__name__, names, 0))


def _is_compiled(function: ast.FunctionDef) -> bool:
    return any(_COMPILING_DECORATOR.search(ast.unparse(decorator)) for decorator in function.decorator_list)


class _CheckProber(checks.CheckProber):
    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        return node if _is_compiled(node) else self.generic_visit(node)


def _must_come_first(statement: ast.stmt) -> bool:
    is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_docstring or (isinstance(statement, ast.ImportFrom) and statement.module == "__future__")


def _probe(name: str, key: Any, node: ast.expr) -> ast.Call:
    return ast.copy_location(ast.Call(ast.Name(_PREFIX + name, ast.Load()), [ast.Constant(key), node], []), node)


def _may_be_a_count(node: ast.expr) -> bool:
    if isinstance(node, ast.Constant):
        return type(node.value) is int
    return not isinstance(node, ast.JoinedStr | ast.Dict | ast.Starred)


class _Prober(ast.NodeTransformer):
    def __init__(self, file: str) -> None:
        self._file, self._is_own = file, is_own_file(file)
        # The function that is being rewritten, and the number of loops around the present node in it.
        self._function, self._loops = "<module>", 0
        # Whether that function is the user's and only returns an expression, which its callers put to different uses.
        self._is_in_helper = False

    def _site(self, node: ast.expr) -> str:
        return f"{self._file}:{node.lineno}:{node.col_offset}:{node.end_col_offset}"

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if _is_compiled(node):
            return node
        outer = self._function, self._loops, self._is_in_helper
        statements = [statement for statement in node.body if not _must_come_first(statement)]
        self._function, self._loops = node.name, 0
        self._is_in_helper = self._is_own and len(statements) == 1 and isinstance(statements[0], ast.Return)
        node.body = [self.visit(statement) for statement in node.body]
        self._function, self._loops, self._is_in_helper = outer
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        """An annotation may be kept as text."""
        node.value = node.value and self.visit(node.value)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        """Read `count` after the call in `count += len(model(x))`, or its old value would undo a skip in that call."""
        target = node.target
        is_variable = isinstance(target.value if isinstance(target, ast.Attribute) else target, ast.Name)
        has_call = any(isinstance(part, ast.Call) for part in ast.walk(node.value))
        self.generic_visit(node)
        if not (self._is_own and is_variable and has_call and isinstance(node.op, ast.Add)):
            return node
        old = copy.copy(target)
        old.ctx = ast.Load()
        # `iadd(*(value, old)[::-1])`, which runs in no frame of ours.
        pair = ast.Subscript(ast.Tuple([node.value, old], ast.Load()), ast.Slice(step=ast.Constant(-1)), ast.Load())
        added = ast.Call(ast.Name(f"{_PREFIX}iadd", ast.Load()), [ast.Starred(pair, ast.Load())], [])
        return ast.copy_location(ast.Assign([target], ast.copy_location(added, node)), node)

    def visit_While(self, node: ast.While | ast.For) -> ast.AST:
        self._loops += 1
        self.generic_visit(node)
        self._loops -= 1
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        self.visit_While(node)
        node.iter = self._watched(node.iter)
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        if not node.is_async:
            node.iter = self._watched(node.iter)
        return node

    def _watched(self, iterable: ast.expr) -> ast.expr:
        """`iter` is called in the script's own frame, so that an error of the iterable's is not taken for ours."""
        iterator = ast.copy_location(ast.Call(ast.Name(f"{_PREFIX}iter", ast.Load()), [iterable], []), iterable)
        is_new = isinstance(iterable, ast.Call) and getattr(iterable.func, "id", None) == "enumerate"
        return _probe("enumeration" if is_new else "loop", self._site(iterable), iterator)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        operands = [node.left, *node.comparators]
        is_remainder = isinstance(node.left, ast.BinOp) and isinstance(node.left.op, ast.Mod)
        sites = [self._site(operand) for operand in operands]
        self.generic_visit(node)
        if not all(map(_may_be_a_count, operands)):
            return node
        operands = [node.left, *node.comparators]
        for index, operator in enumerate(node.ops):
            if is_remainder and index == 0 and isinstance(operator, ast.Eq | ast.NotEq):
                operands[1] = self._probe_remainder("operand", (sites[0], "%", 2), operands[1])
            elif (kind := _OPERATORS.get(type(operator))) is not None:
                for side in 0, 1:
                    operands[index + side] = _probe("operand", (sites[index], kind, side), operands[index + side])
        node.left, *node.comparators = operands
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Mod) and _may_be_a_count(node.left) and _may_be_a_count(node.right):
            site = self._site(node)
            node.left = self._probe_remainder("operand", (site, "%", 0), node.left)
            node.right = self._probe_remainder("modulus", site, node.right)
        return node

    def _probe_remainder(self, name: str, key: Any, node: ast.expr) -> ast.expr:
        call = _probe(name, key, node)
        if self._is_in_helper:
            call.args[0] = ast.Call(ast.Name(f"{_PREFIX}by_caller", ast.Load()), [call.args[0]], [])
        return call

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        self.generic_visit(node)
        if name == "islice":
            node.func = _probe("slicing", None, node.func)
        if self._is_own and _SAVES_OR_EVALUATES.fullmatch(name):
            call = probes.NotableCall(self._file, node.lineno, name, self._function, is_in_loop=self._loops > 0)
            probes.unreached.add(call)
            node.func = _probe("reached", tuple(call), node.func)
        return node
