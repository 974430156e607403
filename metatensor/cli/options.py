"""The options that several commands share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import click
from click.shell_completion import CompletionItem

from ..api.frontends import FRONTENDS
from ..symbolic import SpecError
from ..symbolic.parsing import Reader
from ..workloads.inputs import split_name
from .help import option_in

Command = Callable[..., Any]


no_cache_option = click.option("--no-cache", is_flag=True, help="Neither read nor keep the traces of an hf: model.")


def named_numbers(texts: Sequence[str], flag: str) -> dict[str, int]:
    """The values of a flag such as `--set batch=8,seq=512`."""
    numbers = {}
    for part in [part for text in texts for part in text.split(",")]:
        name, value = split_name(part)
        reader = Reader(value, f"number for {name}")
        number = reader.size() if name else None
        if name is None or reader.token or not isinstance(number, int):
            raise SpecError(f"cannot read {flag} {part!r}; write a name and a whole number, such as batch=8")
        numbers[name] = number
    return numbers


def complete_card(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    """The names of cards for a shell to offer, also after a comma."""
    from ..hardware.cards import known_cards

    earlier, comma, start = typed.rpartition(",")
    return [earlier + comma + name for name in known_cards() if name.startswith(start.lower())]


def target_argument(required: bool = True) -> Callable[[Command], Command]:
    """Adds the target, for which a shell offers files."""
    return click.argument(
        "target", required=required, shell_complete=lambda context, _, typed: [CompletionItem(typed, type="file")]
    )


def request_options(function: Command) -> Command:
    """Adds the options that make a `Request` of a target."""
    call, run, training = option_in("Inputs"), option_in("Device and precision"), option_in("Training")
    ranks, serving, hub = option_in("Several GPUs"), option_in("Serving"), option_in("hf: models")
    options = [
        call(
            "--input",
            "inputs",
            multiple=True,
            metavar="[NAME=]SPEC",
            help="An input, such as 'float32[batch,8]'. Inferred by default.",
        ),
        call("--arg", "args", multiple=True, metavar="NAME=VALUE", help="A plain argument: causal=True."),
        call("--dim", "dims", multiple=True, metavar="RANGE", help="Sizes that must work, such as 'seq<=4096'."),
        call("--frontend", type=click.Choice(list(FRONTENDS)), help="The tensors that a function gets."),
        run(
            "--gpu",
            metavar="CARD",
            shell_complete=complete_card,
            help="Run on this card, such as h100, or on one in a .toml file.",
        ),
        run("--device", metavar="DEVICE", help="Move the model and inputs there, such as cuda. No GPU is needed."),
        run("--dtype", metavar="DTYPE", help="Convert the model and float inputs, such as to bfloat16."),
        run("--autocast", metavar="DTYPE", is_flag=False, flag_value="bfloat16", help="Run the model under autocast."),
        run("--quantize", metavar="METHOD", help="Quantise the linear layers: nf4, int8, awq, fp8 and more."),
        run("--compile", is_flag=True, help="Run the model and its loss under torch.compile."),
        run("--compile-blocks", is_flag=True, help="As --compile, but block by block, which is quicker."),
        run("--compile-mode", metavar="MODE", help="Such as reduce-overhead, for CUDA graphs."),
        training("--train", is_flag=True, help="A training step in steady state."),
        training(
            "--loss",
            metavar="NAME",
            help="Such as cross_entropy, with the labels as the last input, or your own function.",
        ),
        training(
            "--optimizer", metavar="NAME", help="adamw (the default), adam, sgd, muon, adafactor, adamw8bit and more."
        ),
        training(
            "--optimizer-form",
            type=click.Choice(["loop", "foreach", "fused"]),
            help="The default is PyTorch's; for an hf: model, AdamW is fused as in Trainer.",
        ),
        training("--checkpointing", is_flag=True, help="Recompute each block in the backward pass."),
        training("--fused-loss", is_flag=True, help="Compute the head and its cross-entropy in chunks."),
        training("--offload-activations", is_flag=True, help="Keep saved activations in host memory."),
        training("--accumulation", type=click.IntRange(1), metavar="N", help="Batches for each optimizer step."),
        training("--freeze", multiple=True, metavar="PATTERN", help="Parameters not to train, such as 'encoder.*'."),
        training(
            "--lora", type=click.IntRange(1), metavar="RANK", help="Train peft LoRA adapters on the linear layers."
        ),
        ranks(
            "--world-size",
            type=click.IntRange(1),
            metavar="N",
            help="The number of ranks. Figures are for one of them.",
        ),
        ranks("--parallel", type=click.Choice(["fsdp", "ddp"]), help="How ranks share the model; fsdp by default."),
        ranks("--zero", type=click.IntRange(1, 3), metavar="N", help="Shard the optimizer, its gradients, or all."),
        ranks("--offload", is_flag=True, help="Keep what is sharded in host memory."),
        ranks("--tensor-parallel", type=click.IntRange(1), metavar="N", help="Split each layer over this many ranks."),
        serving("--decode", is_flag=True, help="Prefill, then one decoding step with the KV cache."),
        serving("--serve", is_flag=True, help="A server that holds batch sequences of seq tokens at once."),
        serving("--cache-dtype", metavar="DTYPE", help="The dtype of a server's KV cache, such as fp8."),
        serving("--chunk", type=click.IntRange(1), metavar="TOKENS", help="A server's chunk of prefill."),
        serving(
            "--card-share",
            type=click.FloatRange(0, 1, min_open=True),
            metavar="SHARE",
            help="How much of the card a server may take; all by default.",
        ),
        serving("--sampled", type=click.IntRange(1), metavar="N", help="The sequences that a server samples at once."),
        hub("--revision", metavar="NAME", help="The branch, tag or commit of an hf: model."),
        hub("--config", multiple=True, metavar="KEY=VALUE", help="Change an hf: model's config."),
        hub("--attention", metavar="KERNEL", help="sdpa, eager, flash_attention_2 or _3, for an hf: model."),
        hub("--trust-remote-code", is_flag=True, help="Let an hf: model run code from its repository."),
    ]
    for option in reversed(options):
        function = option(function)
    return function


snapshot_option = click.option(
    "--snapshot", type=click.Path(dir_okay=False), help="Write a .pickle file for PyTorch's memory viewer."
)
verbose_option = click.option(
    "--verbose", is_flag=True, help="Add the formula, the largest tensors, the overheads and the costliest modules."
)
set_option = click.option(
    "--set", "settings", multiple=True, metavar="NAME=N", help="The value of a size, such as batch=8."
)
expandable_segments_option = click.option(
    "--expandable-segments", is_flag=True, help="Model that setting of the CUDA allocator."
)
