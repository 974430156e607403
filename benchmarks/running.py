"""`make running`: published models as they are deployed, beside eager PyTorch and onnxruntime.

Each model is a saved program with its checkpoint on disk. About 600 MB is downloaded, and the exports to ONNX are kept
in build/running. Each count of threads has a process of its own, in which every library chooses its kernels freely.
"""

import argparse
import os
import subprocess
import sys
import time
import timeit
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import threadpoolctl
import torch
import transformers as hf
from huggingface_hub import hf_hub_download

import metatensor as mt
from metatensor.numpy import function
from metatensor.torch import kv_cache
from metatensor.torch.hf.caches import cache_parameter

FOLDER = Path(__file__).parent.parent / "build" / "running"
# These hold a library to older instructions than the processor has.
CAPS = ("ONEDNN_MAX_CPU_ISA", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
PROMPT, NEW_TOKENS = np.arange(1000, 1016)[None], 32


class Flat(torch.nn.Module):
    """A model that returns only its first output, for the ONNX exporter."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(*inputs)[0]


class FlatDecoder(Flat):
    """A decoder whose cache goes in and out as plain tensors, for the ONNX exporter."""

    def forward(self, tokens, *past):
        cache = hf.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2])):
            cache.update(keys[:, :, :0], values[:, :, :0], layer)
            cache.layers[layer].keys, cache.layers[layer].values = keys, values
        logits = self.model(tokens, **{cache_parameter(self.model.forward): cache}).logits
        return logits, *[part for layer in cache.layers for part in (layer.keys, layer.values)]


def session_of(name, flat, inputs, threads, free_axes=None):
    path = FOLDER / f"{name}.onnx"
    if not path.exists():
        names = [f"input{index}" for index in range(len(inputs))]
        axes = {name: {axis: f"{name}_length"} for name, axis in zip(names, free_axes or ())}
        tensors = tuple(map(torch.from_numpy, inputs))
        torch.onnx.export(flat.eval(), tensors, f"{path}.part", input_names=names, dynamic_axes=axes, dynamo=False)
        os.replace(f"{path}.part", path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options)
    names = [given.name for given in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays)))


def deployed(name, program):
    program.save(FOLDER / f"{name}.mtp")
    return mt.load(FOLDER / f"{name}.mtp")


def greedy(step, cache=None):
    """Decode from the prompt, and return the last logits. `step` maps tokens and a cache to logits and a cache."""
    tokens = PROMPT
    for _ in range(NEW_TOKENS):
        logits, cache = step(tokens, cache)
        tokens = logits[:, -1:].argmax(-1)
    return logits


def decoder(name, repository, threads):
    model, weights = hf.AutoModelForCausalLM.from_pretrained(repository), checkpoint_of(repository)
    key = cache_parameter(model.forward)
    program = deployed(name, mt.check(model, mt.spec("int64[batch, seq]"), **{key: kv_cache(model)}).all_paths())

    def stepping(run, convert=np.asarray, **options):
        def step(tokens, cache):
            result = run(convert(tokens), **{key: cache}, **options)
            return np.asarray(result.logits), result[key]

        return lambda: greedy(step)

    config = model.config
    past = [np.zeros((1, config.n_head, 2, config.n_embd // config.n_head), "float32")] * (2 * config.n_layer)
    session = session_of(name, FlatDecoder(model), [PROMPT, *past], threads, [1] + [2] * len(past))

    def session_step(tokens, cache):
        logits, *cache = session(tokens, *cache)
        return logits, cache

    return [
        stepping(model, torch.from_numpy),
        stepping(program.bind(weights)),
        stepping(program.run, weights=weights),
        lambda: greedy(session_step, [part[:, :, :0] for part in past]),
    ]


def one_pass(name, repository, threads, model, specs, inputs):
    weights = checkpoint_of(repository)
    program = deployed(name, mt.check(model, *map(mt.spec, specs)).all_paths())
    bound, session = program.bind(weights), session_of(name, Flat(model), inputs, threads)
    return [
        lambda: model(*map(torch.from_numpy, inputs))[0].numpy(),
        lambda: bound(*inputs)[0],
        lambda: program.run(*inputs, weights=weights)[0],
        lambda: session(*inputs)[0],
    ]


def encoder(name, repository, threads):
    tokens = np.random.default_rng(0).integers(1000, 30000, (2, 128))
    mask = (np.arange(128) < [[128], [100]]).astype("int64")
    model = hf.AutoModel.from_pretrained(repository)
    return one_pass(name, repository, threads, model, ["int64[batch, seq]"] * 2, [tokens, mask])


def classifier(name, repository, threads):
    images = np.random.default_rng(0).standard_normal((2, 3, 224, 224), "float32")
    model = hf.AutoModelForImageClassification.from_pretrained(repository)
    return one_pass(name, repository, threads, model, ["float32[batch, 3, 224, 224]"], [images])


def checkpoint_of(repository):
    return hf_hub_download(repository, "model.safetensors")


MODELS = {
    "distilgpt2": (decoder, "distilbert/distilgpt2"),
    "minilm": (encoder, "sentence-transformers/all-MiniLM-L6-v2"),
    "resnet18": (classifier, "microsoft/resnet-18"),
    "resnet50": (classifier, "microsoft/resnet-50"),
}


def fastest(*actions, threads, number=1, rounds=5):
    """The least seconds of each. They take turns. One thread is timed by the CPU's clock, which other work spares."""
    times = []
    for _ in range(rounds):
        times.append([])
        for action in actions:
            # In a pause, the idle threads of the library before stop spinning.
            time.sleep(0.2 if threads > 1 else 0)
            clock = time.perf_counter if threads > 1 else time.process_time
            times[-1].append(min(timeit.repeat(action, timer=clock, number=number, repeat=2)) / number)
    return [min(own) for own in zip(*times)]


@torch.no_grad()
def compare(name, threads, rounds):
    build, repository = MODELS[name]
    actions = build(name, repository, threads)
    expected, *results = [action() for action in actions]
    gaps = [np.abs(result - expected).max() / np.abs(expected).max() for result in results]
    assert max(gaps) < 1e-4, gaps
    eager, *others = fastest(*actions, threads=threads, rounds=rounds)
    shares = " | ".join(f"{seconds / eager:.2f}" for seconds in others)
    print(f"| {name} | {threads} | {eager * 1000:.0f} | {shares} | {max(gaps[:2]):.0e} |", flush=True)


def real_peak():
    model = hf.ResNetForImageClassification(hf.ResNetConfig()).eval()
    program, x = mt.trace(model, mt.spec("float32[batch, 3, 224, 224]")), np.ones((2, 3, 224, 224), "float32")
    program.run(x)
    tracemalloc.start()
    program.run(x)
    real = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    planned = mt.estimate_memory(program).at(batch=len(x)).executor_peak
    print(f"ResNet-50 with its module's weights: peak {real / 2**20:.1f} MiB, {real / planned - 1:+.1%} from the plan")


def seven_operators(x, y):
    return np.tanh(np.sqrt(np.abs(x * y + x - 0.5)) * 2)


def long_chain(threads):
    x, y = np.random.default_rng(0).random((2, 20_000_000), "float32")
    program = mt.trace(function(seven_operators), mt.spec("float32[n]"), mt.spec("float32[n]"))
    plain, ours = fastest(lambda: seven_operators(x, y), lambda: program.run(x, y), threads=threads, rounds=3)
    print(f"seven pointwise operators on 20 million floats: {ours * 1000:.0f} ms ({ours / plain:.2f}x NumPy)")


def small_program(threads):
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2))
    program, x = mt.trace(model, mt.spec("float32[batch, 8]")), np.ones((4, 8), "float32")
    (seconds,) = fastest(lambda: program.run(x), threads=threads, number=500)
    print(f"two small linear layers: {seconds * 1e6:.0f} µs a run")


def measure(options):
    (threads,) = options.threads
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    FOLDER.mkdir(parents=True, exist_ok=True)
    kernels = {pool["architecture"] for pool in threadpoolctl.threadpool_info() if "architecture" in pool}
    print(f"\nOpenBLAS runs its kernels for {', '.join(kernels)}. Times are shares of eager's.\n")
    print("| Model | Threads | Eager, ms | `bind` | `run(weights=path)` | onnxruntime | Our difference |")
    print("|---|--:|--:|--:|--:|--:|--:|", flush=True)
    for name in options.models or MODELS:
        compare(name, threads, options.rounds)
    if not options.models:
        print()
        real_peak()
        long_chain(threads)
        small_program(threads)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--here", action="store_true", help="measure in this process, with its environment as it is")
    options = parser.parse_args()
    if options.here:
        measure(options)
        return
    for threads in map(str, options.threads):
        environment = {name: value for name, value in os.environ.items() if name not in CAPS}
        environment |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), threads)
        command = [sys.executable, "-m", "benchmarks.running", *sys.argv[1:], "--here", "--threads", threads]
        subprocess.run(command, env=environment, check=True)


if __name__ == "__main__":
    main()
