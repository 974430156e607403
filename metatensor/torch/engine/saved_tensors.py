"""Finding the in-place write that spoiled a tensor which autograd had saved."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...core.tape import Node, Storage
from ...runtime.errors import ArgumentError, Operand
from ...symbolic import Substitution
from ...torch_messages import Message


def spoiling_write(raised: Exception, tape: Sequence[Node], at_witness: Substitution) -> ArgumentError | None:
    """Make the error at the line of the write, if `raised` is autograd's about a saved tensor that was changed."""
    report = Message.SAVED_TENSOR_WAS_WRITTEN.search(raised)
    if report is None:
        return None
    shape = [int(size) for size in re.findall(r"\d+", report["shape"])]
    late_writes = int(report["writes"]) - int(report["expected"])
    writes: dict[Storage, list[Node]] = {}
    operators: dict[Storage, set[str]] = {}
    has_shape: set[Storage] = set()
    for node in tape:
        for value in node.outputs:
            operators.setdefault(value.storage, set()).add(node.call.operator.stem.replace("_", ""))
        for index in node.call.written:
            writes.setdefault(node.inputs[index].storage, []).append(node)
        has_shape.update(
            each.storage for each in (*node.inputs, *node.outputs) if list(map(at_witness, each.shape)) == shape
        )
    suspects = [each for each in writes if each in has_shape and len(writes[each]) >= late_writes > 0]
    if not suspects:
        return None
    maker = (report["maker"] or "").lower()

    def likeness(storage: Storage) -> tuple[bool, bool, int]:
        """The backward pass comes to later calls first."""
        return (
            maker in operators.get(storage, ()),
            len(writes[storage]) == int(report["writes"]),
            writes[storage][-1].serial,
        )

    write = writes[max(suspects, key=likeness)][-late_writes]
    error = ArgumentError("this in-place write changes a tensor that the backward pass still needs; work out of place")
    error.operator, error.place = write.operator.partition(".")[0], write.place
    error.operands = (Operand("input", repr(write.inputs[write.call.written[0]])),)
    return error
