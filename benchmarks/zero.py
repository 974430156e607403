"""Dry runs of DeepSpeed against real runs on its CPU accelerator, in two processes over gloo on loopback.

python -m benchmarks.zero [NAME]...

The real runs compile DeepSpeed's Adam, which needs a C++ compiler and takes a few minutes the first time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from .dry_run import SCRIPTS, compare, make_models

OFFLOADS = {1: ("none", "optimizer"), 2: ("none", "optimizer"), 3: ("none", "optimizer", "all")}
CASES = {
    **{
        f"{stage}-{offload}": f"zero.py --stage {stage} --offload {offload}"
        for stage, offloads in OFFLOADS.items()
        for offload in offloads
    },
    # With a large batch, the peak moves from the step or the saving to the backward pass.
    **{
        f"{stage}-large": f"zero.py --stage {stage} --dtype fp32 --accumulate 1 --batch-size 1024" for stage in OFFLOADS
    },
    "0-none": "zero.py --stage 0",
    # Without a GPU, accelerate takes two ranks for one, and so fails where it gathers an evaluation's results.
    **{f"trainer-{stage}": f"trainer.py --no-eval --deepspeed zero{stage}.json" for stage in OFFLOADS},
    "lora-3": "trainer.py --no-eval --lora --deepspeed zero3.json",
}
BUILD = "from deepspeed.ops.op_builder import *; CPUAdamBuilder().load(); FusedAdamBuilder().load()"


def write_configs(folder):
    """Those for Trainer, which fills in each "auto"."""
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    for stage in OFFLOADS:
        zero = {"stage": stage, "reduce_bucket_size": "auto", "stage3_gather_16bit_weights_on_model_save": True}
        config = dict.fromkeys(automatic, "auto") | {"bf16": {"enabled": "auto"}, "zero_optimization": zero}
        (folder / f"zero{stage}.json").write_text(json.dumps(config))


def peak_in_pytorchs_form(stage, folder):
    """What `memory` gives for the step of trainer.py, which it shards with PyTorch's own tools."""
    step = f"--train --accumulation 2 --world-size 2 --zero {stage} --device cpu --input int64[4,128]"
    call = [sys.executable, "-m", "metatensor", "memory", "hf:llama", "--json", *step.split()]
    return json.loads(subprocess.run(call, cwd=folder, stdout=subprocess.PIPE, check=True).stdout)["peak"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    names = parser.parse_args().names or CASES
    os.environ["DS_ACCELERATOR"] = "cpu"
    subprocess.run([sys.executable, "-c", BUILD], check=True, stdout=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        make_models(Path(folder))
        write_configs(Path(folder))
        for name in names:
            script, *arguments = CASES[name].split()
            real = compare(name, [str(SCRIPTS / script), *arguments], folder, world_size=2)
            if name.startswith("trainer-"):
                peak = peak_in_pytorchs_form(name[-1], folder)
                print(f"{'':35} memory --zero {peak:>10,}  {peak / real - 1:+.2%}", flush=True)


if __name__ == "__main__":
    main()
