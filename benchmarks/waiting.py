"""What the user waits for: whole commands on hf: models, as shares of the time that importing the class takes.

Each row has the time on the clock and the CPU time of all processes. On a busy machine, go by the second.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp
from typing import NamedTuple

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
# transformers' defaults are Mixtral 8x7B and ViT-Base.
MIXTRAL = {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "dtype": "bfloat16"}
VIT = {"architectures": ["ViTForImageClassification"], "model_type": "vit"}
MEMORY = "memory --train --gpu h100 --set batch=2,seq=2048"
PLAN = "plan --train --gpu rtx4090 --set batch=16,seq=2048"
FIRST = [
    (LLAMA, [MEMORY, "check", "shapes"]),
    (MIXTRAL, ["memory --gpu h100 --set batch=2,seq=2048"]),
    (VIT, ["check"]),
]
# A finished plan is kept too, so the plans for other sizes all differ.
CACHED = {
    "other sizes": ["memory --train --gpu h100 --set batch=4,seq=1024"] * 3,
    "--fit batch": ["memory --train --gpu h100 --set seq=512 --fit batch"] * 3,
    "--fit seq": ["memory --train --gpu h100 --set batch=2 --fit seq"] * 3,
    "the same plan": [PLAN] * 3,
    "plan, other sizes": [PLAN.replace("2048", str(length)) for length in (2032, 2016, 2000)],
}


class Seconds(NamedTuple):
    clock: float
    cpu: float


def timed(words, cache=""):
    # An installed package has its bytecode compiled.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    started, before = time.perf_counter(), os.times()
    done = subprocess.run(
        [sys.executable, *words], env=environment | {"METATENSOR_CACHE_DIR": cache}, capture_output=True
    )
    after = os.times()
    assert done.returncode in (0, 1) and b"Traceback" not in done.stderr, done.stderr.decode()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return Seconds(time.perf_counter() - started, cpu)


def answer(text, model, cache):
    name, *options = text.split()
    return timed(["-m", "metatensor", name, f"hf:{model}", *options], cache)


def medians(runs):
    return Seconds(*map(median, zip(*runs)))


def show(name, took, unit):
    clock, cpu = (f"{own:6.2f} s {own / other:5.2f}" for own, other in zip(took, unit))
    print(f"{name:44}{clock}    CPU {cpu}", flush=True)


def first_answers(config, commands, folder, runs):
    """Print the rows of one model. Returns its folder, the time of its imports, and that of its first command."""
    model, architecture = mkdtemp(dir=folder), config["architectures"][0]
    Path(model, "config.json").write_text(json.dumps(config))
    importing = ["-c", f"from transformers import {architecture}"]
    rounds = [[timed(importing), *[answer(text, model, mkdtemp(dir=folder)) for text in commands]] for _ in range(runs)]
    imports, *answers = map(medians, zip(*rounds))
    show(f"importing {architecture}", imports, imports)
    for text, took in zip(commands, answers):
        show(f"  a first {text.split()[0]}", took, imports)
    return model, imports, answers[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, choices=(1, 2, 3), default=3, help="of which a row is the median")
    runs = parser.parse_args().runs
    with TemporaryDirectory() as folder:
        (llama, imports, first), *_ = [first_answers(*model, folder, runs) for model in FIRST]
        cache = mkdtemp(dir=folder)
        show("Llama: a first plan, in first memory answers", answer(PLAN, llama, cache), first)
        answer(MEMORY, llama, cache)
        for name, texts in CACHED.items():
            show(f"  cached, {name}", medians(answer(text, llama, cache) for text in texts[:runs]), imports)


if __name__ == "__main__":
    main()
