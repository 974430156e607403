"""What vLLM holds: the weights, a full KV cache, and the work of its profile run on one chunk of prompts.

A server's attention reads its cache in place, so nothing that it computes grows with the length of the sequences. The
model's own code therefore runs on short rows, and the pool in `cache_pool.py` has the sequences' real length.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import transformers_private
from ...core.memory_annotations import KV_CACHE, Overhead
from ...core.servers import Server, ServerSettings
from ...hardware import servers
from ...hardware.allocator_settings import MIB
from ...hardware.attention import KERNEL_CHOICE
from ...hardware.cards import current_card
from ...symbolic import SpecError, UndecidedError
from ...torch_private import uncompiled
from ...tracing.dispatch import current
from ..engine.symbols import term_of
from ..hf.caches import cache_parameter, generation_options, label_cache
from .cache_pool import CachePool, cache_dtype_named, is_told_by_short_prompt
from .chunk_pass import ChunkPass
from .parallel import end_setup
from .ranks import RankGrid
from .server_buffers import ServerBuffers
from .steps import Autocast, Module, Step, bound_step, compute_dtype_of, inferring

# The tokens of the prompt that shows what the model caches. No size of a recurrent state is likely to equal it.
_SHORT_PROMPT = 7
# A chunk is cut into rows of this many tokens, as if they came from several prompts.
_ROW = 128


def serve_step(
    model: Module,
    autocast: Autocast = None,
    *,
    cache_dtype: torch.dtype | str | None = None,
    chunk: int | None = None,
    card_share: float | None = None,
    sampled: int | None = None,
    tensor_parallel: int = 1,
) -> Step:
    """A function of token IDs `[batch, seq]` with the memory of a server that holds `batch` sequences of `seq` tokens.

    Give it to `estimate_memory` in place of a transformers model. What is left out has vLLM's default for the card.

    Args:
        cache_dtype: That of keys and values, such as "fp8". By default the model's.
        chunk: The most tokens of prompts that are read in one step.
        card_share: How much of a card the server may take, beside the CUDA context and NCCL.
        sampled: The most sequences that are sampled in one step, for which the server keeps room.
        tensor_parallel: The number of ranks over which the model's own plan splits it. The step is that of one.
    """
    dtype, pool_dtype = compute_dtype_of(autocast), cache_dtype_named(cache_dtype)
    ranks = replace(RankGrid.chosen(tensor_parallel=tensor_parallel), like_server=True)
    for name, count in ("chunk", chunk), ("sampled", sampled):
        if count is not None and (not isinstance(count, int) or count < 1):
            raise SpecError(f"{name} is a whole number, 1 at least, not {count!r}")
    if card_share is not None and not (isinstance(card_share, int | float) and 0 < card_share <= 1):
        raise SpecError(f"the share of the card is above 0 and at most 1, such as 0.9, not {card_share!r}")

    def step(model: Module, /, *args: Any, **kwargs: Any) -> Tensor:
        tokens = _token_ids(args, kwargs)
        settings = servers.settings_for(current_card() if tokens.is_cuda else None, chunk, sampled, card_share)
        _group_experts(model)
        with inferring(model, dtype, ranks):
            return _serve(model, tokens, settings, pool_dtype, ranks.tensor)

    bound = bound_step(step, model)
    _require_decoder(model)
    return bound


def _require_decoder(model: Module) -> None:
    name, config = type(model).__name__, getattr(model, "config", None)
    if cache_parameter(uncompiled(model).forward) is None or not hasattr(config, "get_text_config"):
        raise SpecError(f"{name} is no transformers model with a cache, so it cannot be served")
    if getattr(config, "is_encoder_decoder", False):
        raise SpecError(f"{name} has an encoder, and serving is modelled for decoders alone; --decode sizes it")
    can_generate = getattr(model, "can_generate", None)
    if can_generate is not None and not can_generate():
        raise SpecError(f"{name} generates no tokens, so it keeps no cache when it is served; leave --serve out")


def _token_ids(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    tokens = args[0] if args else kwargs.get("input_ids")
    if not isinstance(tokens, Tensor) or tokens.ndim != 2 or tokens.is_floating_point():
        raise SpecError("serving takes token IDs as its first input, such as int64[batch, seq]")
    if len(args) + len(kwargs) > 1:
        current().memory.assume("Serving reads only the token IDs; the other inputs are not computed with.")
    return tokens


def _state_assumptions(server: Server, pool: CachePool, model: Any, on_gpu: bool) -> None:
    memory, (chunk, sampled, card_share) = current().memory, server.settings
    memory.assume(
        f"The server is {servers.VLLM}. It reads prompts in chunks of {chunk:,} tokens (--chunk), and samples up to "
        f"{sampled:,} sequences at once (--sampled)."
    )
    memory.assume(pool.description())
    if on_gpu:
        memory.assume(
            f"It may take {card_share * 100:g}% of the card (--card-share), and leaves at least "
            f"{servers.margin_bytes(server, current_card()) / MIB:,.0f} MiB free."
        )
    if model.config.get_text_config(decoder=True) is not model.config:
        memory.assume("The work on images or audio is not counted. vLLM keeps room for it, often 1 to 2 GiB.")


def _group_experts(model: Module) -> None:
    """Choose grouped experts, as servers do. transformers would copy each token's if there are few tokens."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        config = vars(module).get("config")
        if hasattr(module, "num_experts") and getattr(config, transformers_private.EXPERTS, None) == "auto":
            # The user's model has the same config.
            own = vars(module)["config"] = copy.deepcopy(config, copies)
            setattr(own, transformers_private.EXPERTS, "grouped_mm")


def _serve(model: Any, tokens: Tensor, settings: ServerSettings, pool_dtype: torch.dtype | None, ranks: int) -> Tensor:
    recorder, config = current(), model.config.get_text_config(decoder=True)
    recorder.memory.lacks_values = "serving is modelled by its memory and time alone, and computes no real values"
    cache = _sample_cache(model, tokens)
    mixers = _layers_that_write_cache(model)
    # That only showed the cache's form.
    end_setup(model)
    pool = CachePool(cache, tokens.shape[1], pool_dtype, model, ranks)
    length = min(settings.chunk, _ROW, getattr(config, "max_position_embeddings", None) or _ROW)
    rows = -(-settings.chunk // max(length, 1))
    chunk_pass = ChunkPass(model, mixers, rows * length, ranks)
    buffers = ServerBuffers(model, tokens, settings, pool, ranks)
    buffers.hold_workspaces(chunk_pass.experts.values())
    with chunk_pass.recording(), buffers.expanding_latents():
        vocabulary = int(_forward_of(model)(tokens[:1, :1].repeat(rows, length)).logits.shape[-1])
    activation_bytes = chunk_pass.peak_bytes()
    transient_bytes = max(activation_bytes + buffers.latent_bytes, buffers.sample(vocabulary))

    graph_bytes = 0
    if tokens.is_cuda:
        layers = getattr(config, "num_hidden_layers", len(pool.layers))
        graph_bytes = servers.graph_bytes(current_card(), settings, layers, activation_bytes)
        source = "an allowance for the graphs that vLLM captures, and their pool"
        recorder.memory.overheads.append(Overhead("CUDA graphs", graph_bytes, source))
    sequences, positions = map(term_of, tokens.shape)
    kernels = chunk_pass.kernels(pool, vocabulary)
    recorder.memory.server = Server(
        settings, sequences, positions, kernels, chunk_pass.launches, transient_bytes, graph_bytes
    )
    # The server has its own kernel for attention.
    recorder.memory.assumptions[:] = [
        text for text in recorder.memory.assumptions if not text.startswith(KERNEL_CHOICE)
    ]
    _state_assumptions(recorder.memory.server, pool, model, tokens.is_cuda)
    return tokens[:, -1].clone()


def _sample_cache(model: Any, tokens: Tensor) -> object:
    """The model's own cache after a short prompt, or after the whole one if a short one does not show its form."""

    def cache_after(prompt: Tensor) -> object:
        cache = getattr(_forward_of(model)(prompt), str(cache_parameter(uncompiled(model).forward)), None)
        if cache is None:
            raise SpecError(f"{type(model).__name__} returns no cache, so it cannot be served")
        _require_known_form(cache, model.config.get_text_config(decoder=True))
        label_cache(cache)
        return cache

    cache = cache_after(tokens[:, :1].repeat(1, _SHORT_PROMPT))
    return cache if is_told_by_short_prompt(cache, _SHORT_PROMPT) else cache_after(tokens)


def _require_known_form(cache: object, config: Any) -> None:
    """Refuse the caches of old releases that do not show what a server would keep."""
    has_window = getattr(config, "sliding_window", None) and getattr(config, "use_sliding_window", True)
    has_window = has_window or getattr(config, "attention_chunk_size", None)
    if transformers_private.is_before(4, 56) and (has_window or isinstance(cache, tuple)):
        raise UndecidedError(
            f"the cache of this model in transformers {transformers_private.version()} does not show what a server "
            "keeps; its serving is modelled from 4.56 on"
        )


def _forward_of(model: Module) -> Callable[..., Any]:
    return partial(model, **generation_options(uncompiled(model).forward))


def _layers_that_write_cache(model: Module) -> set[str]:
    """The paths of the attention and recurrent layers, which are of the classes that write to the cache."""
    recorder, modules = current(), dict(model.named_modules())
    cached = {storage for storage, label in recorder.memory.labels.items() if label.kind == KV_CACHE}
    # A projection may make a tensor of the cache or a view of one, so only layers with submodules count.
    layers = {path: type(module) for path, module in modules.items() if next(module.children(), None) is not None}
    writers = {
        value.storage: layers[node.module]
        for node in recorder.tape or ()
        if node.module is not None and node.module in layers
        for value in node.outputs
        if value.storage in cached
    }
    classes = set(writers.values())
    return {path for path, kind in layers.items() if kind in classes}
