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
    options = [
        click.option(
            "--input", "inputs", multiple=True, metavar="[NAME=]SPEC", help="An input, such as 'float32[batch,8]'."
        ),
        click.option("--arg", "args", multiple=True, metavar="NAME=VALUE", help="A plain argument: causal=True."),
        click.option(
            "--dim", "dims", multiple=True, metavar="RANGE", help="Sizes that must work, such as 'seq<=4096'."
        ),
        click.option("--frontend", type=click.Choice(list(FRONTENDS)), help="The tensors that a function gets."),
        click.option("--trust-remote-code", is_flag=True, help="Let an hf: model run code from its repository."),
        click.option("--revision", help="The branch, tag or commit of an hf: model."),
        click.option("--config", multiple=True, metavar="KEY=VALUE", help="Change an hf: model's config."),
        click.option("--attention", metavar="KERNEL", help="sdpa, eager, flash_attention_2 or _3, for an hf: model."),
        click.option("--quantize", metavar="METHOD", help="Quantise the linear layers: nf4, int8, awq, fp8 and more."),
        click.option("--device", help="Move the model and inputs there, such as cuda. No GPU is needed."),
        click.option(
            "--gpu",
            metavar="CARD",
            shell_complete=complete_card,
            help="Run on this card, such as h100, or on one in a .toml file.",
        ),
        click.option("--dtype", help="Convert the model and float inputs, such as to bfloat16."),
        click.option(
            "--autocast", metavar="DTYPE", is_flag=False, flag_value="bfloat16", help="Run the model under autocast."
        ),
        click.option("--decode", is_flag=True, help="Prefill, then one decoding step with the KV cache."),
        click.option("--serve", is_flag=True, help="A server that holds batch sequences of seq tokens at once."),
        click.option("--cache-dtype", metavar="DTYPE", help="The dtype of a server's KV cache, such as fp8."),
        click.option("--chunk", type=click.IntRange(1), metavar="TOKENS", help="A server's chunk of prefill."),
        click.option(
            "--card-share", type=click.FloatRange(0, 1, min_open=True), help="How much of the card it may take; 1."
        ),
        click.option("--sampled", type=click.IntRange(1), help="The sequences that it samples at once."),
        click.option("--train", is_flag=True, help="A training step in steady state."),
        click.option("--loss", help="Such as cross_entropy, with the labels as the last input, or your own function."),
        click.option("--optimizer", help="adamw (the default), adam, sgd, muon, adafactor, adamw8bit and more."),
        click.option(
            "--optimizer-form",
            type=click.Choice(["loop", "foreach", "fused"]),
            help="The default is PyTorch's; for an hf: model, AdamW is fused as in Trainer.",
        ),
        click.option("--checkpointing", is_flag=True, help="Recompute each block in the backward pass."),
        click.option("--fused-loss", is_flag=True, help="Compute the head and its cross-entropy in chunks."),
        click.option("--offload-activations", is_flag=True, help="Keep saved activations in host memory."),
        click.option("--compile", is_flag=True, help="Run the model and its loss under torch.compile."),
        click.option("--compile-blocks", is_flag=True, help="As --compile, but block by block, which is quicker."),
        click.option("--compile-mode", metavar="MODE", help="Such as reduce-overhead, for CUDA graphs."),
        click.option("--accumulation", type=click.IntRange(1), help="Batches for each optimizer step."),
        click.option(
            "--freeze", multiple=True, metavar="PATTERN", help="Parameters not to train, such as 'encoder.*'."
        ),
        click.option(
            "--lora", type=click.IntRange(1), metavar="RANK", help="Train peft LoRA adapters on the linear layers."
        ),
        click.option("--world-size", type=click.IntRange(1), help="The number of ranks. Figures are for one of them."),
        click.option(
            "--parallel", type=click.Choice(["fsdp", "ddp"]), help="How ranks share the model; fsdp by default."
        ),
        click.option("--zero", type=click.IntRange(1, 3), help="Shard the optimizer, its gradients, or all."),
        click.option("--offload", is_flag=True, help="Keep what is sharded in host memory."),
        click.option("--tensor-parallel", type=click.IntRange(1), help="Split each layer over this many ranks."),
    ]
    for option in reversed(options):
        function = option(function)
    return function


snapshot_option = click.option(
    "--snapshot", type=click.Path(dir_okay=False), help="Write a .pickle file for PyTorch's memory viewer."
)
verbose_option = click.option(
    "--verbose", is_flag=True, help="Also show the largest tensors, the card's overheads, the costliest modules."
)
set_option = click.option(
    "--set", "settings", multiple=True, metavar="NAME=N", help="The value of a size, such as batch=8."
)
expandable_segments_option = click.option(
    "--expandable-segments", is_flag=True, help="Model that setting of the CUDA allocator."
)
