"""Dry runs against real runs of the same scripts on the CPU, whose peaks come from the profiler's allocation events.

python -m benchmarks.dry_run [NAME]...              the scripts of benchmarks/scripts whose libraries are installed
python -m benchmarks.dry_run --script FILE ARG...   any other script that ends by itself, from the present folder
"""

import argparse
import importlib.util
import json
import os
import runpy
import socket
import subprocess
import sys
import tempfile
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
SCRIPTS = ROOT / "benchmarks" / "scripts"
WHOLE_RUNS = ROOT / "benchmarks" / "whole_runs"
MOST_SECONDS = 300
COLLECTIVES_OF_DEEPSPEED = [
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather",
    "all_gather_into_tensor",
    "reduce_scatter_tensor",
]


class Case(NamedTuple):
    command: str
    needs: str = "torch"
    world_size: int | None = None


CASES = {
    "plain": Case("plain.py"),
    "trainer": Case("trainer.py", "accelerate"),
    "peft": Case("trainer.py --lora", "peft"),
    "trl": Case("sft.py", "trl"),
    "accelerate": Case("accelerated.py", "accelerate"),
    "lightning": Case("lightning_module.py", "lightning"),
    "diffusers": Case("diffusion.py", "diffusers"),
    "generate": Case("generation.py", "transformers"),
    "ddp": Case("ranks.py ddp", world_size=2),
    "ddp-views": Case("ranks.py ddp-views", world_size=2),
    "fsdp": Case("ranks.py fsdp", world_size=2),
    "fsdp1": Case("ranks.py fsdp1", world_size=2),
    # Scripts with evaluation and uneven batches, of which a dry run skips most.
    **{
        file.stem: Case(f"../whole_runs/{file.name}") for file in sorted(WHOLE_RUNS.glob("*.py")) if file.stem != "data"
    },
}


def make_models(folder):
    """Small checkpoints. They are in bfloat16 or float16, since the profiler does not see weights that stay mapped."""
    import tokenizers
    import transformers

    words = ["<pad>", "<end>", *[f"w{index}" for index in range(2046)]]
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(words, range(len(words)))), "<pad>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="<pad>", eos_token="<end>")
    tokenizer.save_pretrained(folder / "llama")
    sizes = dict(hidden_size=128, intermediate_size=384, num_hidden_layers=2, num_attention_heads=4)
    config = transformers.LlamaConfig(vocab_size=len(words), pad_token_id=0, eos_token_id=1, **sizes)
    transformers.LlamaForCausalLM(config).half().save_pretrained(folder / "llama")
    config.update({name: "float32" for name in ("dtype", "torch_dtype") if name in vars(config)})
    config.save_pretrained(folder / "llama")
    if importlib.util.find_spec("diffusers"):
        import diffusers

        blocks = dict(
            down_block_types=["DownBlock2D", "AttnDownBlock2D"], up_block_types=["AttnUpBlock2D", "UpBlock2D"]
        )
        diffusers.UNet2DModel(32, block_out_channels=[32, 64], **blocks).half().save_pretrained(folder / "unet")


def profile_script(output, script, *arguments):
    """Run a script in this process, and write its peak to a file."""
    import torch
    from torch.profiler import ProfilerActivity, profile

    if "WORLD_SIZE" in os.environ:
        oracle = runpy.run_path(str(ROOT / "tests" / "gloo_oracle.py"))
        torch.distributed.init_process_group = lambda *_, **__: oracle["join_group"]()
        if "DS_ACCELERATOR" in os.environ:
            oracle["finish_at_once"](COLLECTIVES_OF_DEEPSPEED)
            # This spares the compilation of collectives that only inference uses.
            importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
        # The group's destructor can deadlock, as it holds the GIL and joins a worker that waits for it.
        torch.distributed.destroy_process_group = torch.distributed.barrier
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # The profiler sees only this thread.
    sys.argv, sys.path[0] = [script, *arguments], str(Path(script).resolve().parent)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        runpy.run_path(script, run_name="__main__")
    events = [each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    Path(output).write_text(str(max(accumulate(changes, initial=0))))
    if "WORLD_SIZE" in os.environ:
        os._exit(0)


def environments_of_ranks(world_size):
    """One for each process of a real run. The ranks meet on the loopback interface."""
    if world_size is None:
        return [dict(os.environ)]
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = dict(WORLD_SIZE=str(world_size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free.getsockname()[1]))
    return [os.environ | shared | dict(RANK=str(rank), LOCAL_RANK=str(rank)) for rank in range(world_size)]


def real_peak(command, folder, world_size=None):
    """That of the fullest rank."""
    with tempfile.TemporaryDirectory() as results:
        ranks = []
        for rank, environment in enumerate(environments_of_ranks(world_size)):
            call = [sys.executable, "-P", __file__, "--profile", f"{results}/{rank}", *command]
            ranks.append(subprocess.Popen(call, cwd=folder, env=environment, stdout=sys.stderr.fileno()))
        try:
            assert not any(each.wait(MOST_SECONDS) for each in ranks), "the real run failed"
        finally:
            for each in ranks:
                each.kill()
        return max(int(file.read_text()) for file in Path(results).iterdir())


def dry_peak(command, folder, world_size=None):
    ranks = ["--world-size", str(world_size)] if world_size else []
    call = [sys.executable, "-m", "metatensor", "dry-run", "--device", "cpu", "--json", *ranks, *command]
    answer = json.loads(subprocess.run(call, cwd=folder, stdout=subprocess.PIPE, check=False).stdout)
    assert "peak" in answer, answer["error"]
    return answer["peak"]


def compare(name, command, folder, world_size=None):
    dry, real = dry_peak(command, folder, world_size), real_peak(command, folder, world_size)
    print(f"{name:16} real {real:>13,}  dry run {dry:>13,}  {dry / real - 1:+.2%}", flush=True)
    return real


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--script", nargs=argparse.REMAINDER)
    parser.add_argument("--profile", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.profile:
        profile_script(*args.profile)
    elif args.script:
        compare(args.script[0], args.script, Path.cwd())
    else:
        with tempfile.TemporaryDirectory() as folder:
            make_models(Path(folder))
            for name in args.names or [name for name, case in CASES.items() if importlib.util.find_spec(case.needs)]:
                script, *arguments = CASES[name].command.split()
                compare(name, [str(SCRIPTS / script), *arguments], folder, CASES[name].world_size)


if __name__ == "__main__":
    main()
