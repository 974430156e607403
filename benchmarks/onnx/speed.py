"""The whole `check` command on MiniLM against the import of onnx-ir, and its growth with the number of nodes.

Times are CPU times of whole processes.

    python -m benchmarks.onnx.speed [FOLDER]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import onnx
from onnx.helper import make_node

from .published import MODELS, path_of

REPEATS = 7


def cost(*words):
    """The seconds and the peak MiB of a Python process."""
    # An installed package has its bytecode compiled.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    process = subprocess.Popen([sys.executable, *words], env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, words
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def write_chain(path, count):
    """Residual blocks of ten nodes, four of which compute a shape, with a weight for each. It needs `n <= 64`."""
    weights = {"first": np.array([0]), "rest": np.array([-1, 8]), "table": np.ones((64, 8), np.float32)}
    nodes = [make_node("Shape", ["x"], ["n"], start=1, end=2), make_node("Slice", ["table", "first", "n"], ["rows"])]
    nodes.append(make_node("Add", ["x", "rows"], ["h0"]))
    for block in range(count // 10):
        weights[f"w{block}"] = np.ones((8, 8), np.float32)
        steps = [
            ("Shape", "h", "s", {}),
            ("Gather", "s first", "b", {}),
            ("Identity", "b", "c", {}),
            ("Concat", "c rest", "t", {"axis": 0}),
            ("MatMul", "h w", "m", {}),
            ("Relu", "m", "r", {}),
            ("Reshape", "r t", "v", {}),
            ("Softmax", "v", "p", {}),
            ("Mul", "p m", "q", {}),
        ]
        for operator, inputs, output, attributes in steps:
            names = [name if name in weights else f"{name}{block}" for name in inputs.split()]
            nodes.append(make_node(operator, names, [f"{output}{block}"], f"/blocks.{block}/{operator}", **attributes))
        nodes.append(make_node("Add", [f"h{block}", f"q{block}"], [f"h{block + 1}"]))
    graph = onnx.helper.make_graph(
        nodes,
        "chain",
        [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", "n", 8])],
        [onnx.ValueInfoProto(name=nodes[-1].output[0])],
        [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)]), path)


def main(folder=None):
    command = ["-m", "metatensor", "check"]
    model = path_of(*MODELS[0][:2], folder)
    pairs = [(cost("-c", "import onnx_ir")[0], cost(*command, model)[0]) for _ in range(REPEATS)]
    imported, checked = map(median, zip(*pairs))
    print(
        f"import onnx_ir {imported:.2f} s, check of MiniLM {checked:.2f} s: {checked / imported:.2f} times", flush=True
    )
    with tempfile.TemporaryDirectory() as scratch:
        for count in 10, 10_000, 30_000, 100_000:
            write_chain(path := Path(scratch, "chain.onnx"), count)
            seconds, peak = cost(*command, path)
            print(f"{count:>7,} nodes: {seconds:5.1f} s, {peak:4.0f} MiB", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
