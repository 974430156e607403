"""Choosing a made-up truth value so that the script's check of it passes.

The bytecode after the reading is followed once for each answer. That covers `assert`, `if ...: raise`, `not`, `and`,
`or`, a variable that holds the answer, and a function that returns it.
"""

from __future__ import annotations

import dis
from bisect import bisect_right
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple

from ...runtime.locations import frames_outward, is_our_frame, user_frame

# A `raise` that lies further on than this is not the answer's doing.
_MOST_INSTRUCTIONS = 400
_KEEP_THE_ANSWER = ("TO_BOOL", "COPY", "NOP", "NOT_TAKEN", "EXTENDED_ARG", "JUMP_FORWARD")
_LEAVE = ("RETURN_CONST", "YIELD_VALUE", "FOR_ITER")


class _Outcome(NamedTuple):
    """What a function does with an answer: it raises on every path, or returns a truth value, or neither."""

    raises: bool = False
    returned: bool | None = None


def passing_answer(usual: bool, innermost: FrameType) -> bool:
    """Return `usual`, unless the code that asks is sure to raise on it and not on the other answer."""
    own = user_frame(innermost)
    asking = (frame for frame in frames_outward(innermost) if frame is own or _tests_it_itself(frame))
    frame = next(asking, None)
    return not usual if _raises(frame, usual) and not _raises(frame, not usual) else usual


def _tests_it_itself(frame: FrameType) -> bool:
    """Whether a function of PyTorch's branches on the tensor, as `torch._assert` does."""
    if is_our_frame(frame):
        return False
    return _is_truth_test(_instructions(frame.f_code)[_index_at(frame.f_code, frame.f_lasti)])


def _raises(frame: FrameType | None, answer: bool) -> bool:
    for caller in frames_outward(frame):
        outcome = _outcome(caller.f_code, caller.f_lasti, answer)
        if outcome.returned is None:
            return outcome.raises
        answer = outcome.returned
    return False


@lru_cache(256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _index_at(code: CodeType, offset: int) -> int:
    return bisect_right(_instructions(code), offset, key=lambda instruction: instruction.offset) - 1


def _is_truth_test(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("TO_BOOL", "UNARY_NOT") or _jumps_if(instruction) is not None


def _jumps_if(instruction: dis.Instruction) -> bool | None:
    """The truth value on which an instruction jumps, if it is such a jump."""
    return True if "IF_TRUE" in instruction.opname else False if "IF_FALSE" in instruction.opname else None


@lru_cache(1024)
def _outcome(code: CodeType, offset: int, answer: bool) -> _Outcome:
    """Follow every path from the instruction that gets `answer`, until it raises or leaves."""
    instructions, start = _instructions(code), _index_at(code, offset)
    if not _is_truth_test(instructions[start]):
        # The answer is a call's result. Python 3.11 may make the call one instruction early.
        start += 2 if instructions[start].opname == "PRECALL" else 1
    # For each path: its next instruction, and what is known of the top of the stack and of variables.
    paths: list[tuple[int, bool | None, dict[str, bool | None]]] = [(start, answer, {})]
    has_forked = False
    for _ in range(_MOST_INSTRUCTIONS):
        if not paths:
            return _Outcome(raises=True)
        index, top, variables = paths.pop()
        instruction = instructions[index]
        name, following = instruction.opname, [index + 1]
        if name == "RETURN_VALUE":
            return _Outcome(returned=None if has_forked else top)
        # `StopIteration` is how a loop ends, which a made-up value must be able to bring about.
        if name in _LEAVE or instruction.argval == "StopIteration":
            break
        if name in ("RAISE_VARARGS", "RERAISE"):
            continue
        if instruction.opcode in dis.hasjrel:
            following = _after_jump(instruction, top, index + 1, _index_at(code, instruction.argval))
            has_forked |= len(following) > 1
        if name in ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL"):
            variables, top = variables | {instruction.argval: top}, None
        elif name.startswith(("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL")):
            top = variables.get(instruction.argval)
        elif name == "UNARY_NOT":
            top = None if top is None else not top
        elif name not in _KEEP_THE_ANSWER and not name.endswith("_OR_POP"):
            top = None
        paths += [(successor, top, variables) for successor in following]
    return _Outcome()


def _after_jump(instruction: dis.Instruction, top: bool | None, next_index: int, target: int) -> list[int]:
    """The instructions that may follow a jump."""
    if instruction.opname.startswith(("JUMP_FORWARD", "JUMP_BACKWARD")):
        return [target]
    if top is None or (jumps_if := _jumps_if(instruction)) is None:
        return [next_index, target]
    return [target if top is jumps_if else next_index]
