"""Three published models: the share of their tensors that get a formula, and those against onnxruntime's real shapes.

A size that values decide counts as a formula. It is read off the first tensor that has it as a whole axis, and all the
other tensors must then agree. The models are downloaded from the Hugging Face Hub, or taken from a folder.

    python -m benchmarks.onnx.published [FOLDER]
"""

import sys
from pathlib import Path

import numpy as np
import onnx

import metatensor as mt
from metatensor.onnx.annotating import results_on
from metatensor.symbolic import Substitution, symbols_of

from .models import session_of

random = np.random.default_rng(0)


def minilm(batch, length):
    ids = random.integers(1000, 2000, (batch, length))
    arrays = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return {"batch_size": batch, "sequence_length": length}, arrays


def piper(batch, length):
    # Without noise, the values can be compared too.
    arrays = {"input_lengths": np.full(batch, length), "scales": np.array([0, 1, 0], np.float32)}
    return {"batch_size": batch, "phonemes": length}, {"input": random.integers(1, 100, (batch, length)), **arrays}


def kokoro(length):
    arrays = {"style": random.standard_normal((1, 256), np.float32) / 10, "speed": np.array([2], np.float32)}
    return {"sequence_length": length}, {"input_ids": random.integers(1, 100, (1, length)), **arrays}


# The repository, the file, and three sets of sizes and inputs.
MODELS = [
    ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", [minilm(1, 1), minilm(3, 17), minilm(1, 200)]),
    (
        "rhasspy/piper-voices",
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
        [piper(1, 1), piper(2, 7), piper(1, 20)],
    ),
    ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx", [kokoro(2), kokoro(3), kokoro(6)]),
]


def path_of(repository, file, folder=None):
    if folder is not None:
        return str(Path(folder, repository.partition("/")[2], file))
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, file)


def session_with_every_output(path):
    model = onnx.load(path)
    names = [name for node in model.graph.node if node.op_type != "Constant" for name in node.output if name]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return session_of(model.SerializeToString()), names


def differing(formulas, real, sizes):
    """The tensors whose formula or dtype is not the real one."""
    sizes = dict(sizes)
    for name, found in formulas.items():
        for size, actual in zip(found.shape, real[name].shape):
            if isinstance(size, mt.Dim):
                sizes.setdefault(size.name, actual)
    at_sizes = Substitution(sizes)
    shapes = {name: tuple(map(at_sizes, found.shape)) for name, found in formulas.items()}
    return [
        name
        for name, shape in shapes.items()
        if any(map(symbols_of, shape)) or (shape, formulas[name].dtype) != (real[name].shape, real[name].dtype.name)
    ]


def main(folder=None):
    wrong = 0
    for repository, file, trials in MODELS:
        path = path_of(repository, file, folder)
        program, (session, names) = mt.load(path), session_with_every_output(path)
        report = mt.check(program)
        results = results_on(report._target, report._found.main)
        formulas = {value.name: found for value, found in results.items() if found.dtype is not None}
        print(f"{repository}: {report.verdict}, needs {[needed.text for needed in report.requirements]}")
        symbols = len(report._found.main.graph.binders)
        print(f"  formulas for {len(formulas)} of {len(names)} tensors; values decide {symbols} sizes")
        for sizes, arrays in trials:
            real = dict(zip(names, session.run(None, arrays)))
            others = differing(formulas, real, sizes)
            wrong += len(others)
            errors = [abs(ours - real[name]).max() / abs(ours).max() for name, ours in program.run(**arrays).items()]
            print(
                f"  at {sizes}: {len(others)} differ {others[:3] or ''}; largest error of a run {max(errors):.1e}",
                flush=True,
            )
    return wrong > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
