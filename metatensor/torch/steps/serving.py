"""What a server such as vLLM holds: the weights, a full KV cache, and the work on one chunk of a prompt.

A server's attention reads its cache in place, so nothing that it computes grows with the length of the sequences. The
model's own code therefore runs on short rows, and the pool in `cache_pool.py` has the sequences' real length.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import transformers_private
from ...core.memory_annotations import KV_CACHE, NO_MEMORY, PARAMETERS, Label
from ...core.tape import annotate
from ...hardware.servers import DEFAULT_CARD_SHARE, DEFAULT_CHUNK, DEFAULT_SAMPLED
from ...symbolic import SpecError, UndecidedError
from ...torch_private import local_shard, uncompiled
from ...tracing.dispatch import current
from ..hf.caches import cache_parameter, label_cache
from .cache_pool import CachePool, cache_dtype_named, is_told_by_short_prompt
from .ranks import RankGrid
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
    chunk: int = DEFAULT_CHUNK,
    card_share: float = DEFAULT_CARD_SHARE,
    sampled: int = DEFAULT_SAMPLED,
    tensor_parallel: int = 1,
) -> Step:
    """A function of token IDs `[batch, seq]` with the memory of a server that holds `batch` sequences of `seq` tokens.

    Give it to `estimate_memory` in place of a transformers model. Its steady step decodes one token of each sequence.

    Args:
        cache_dtype: That of keys and values, such as "fp8". By default the model's.
        chunk: The most tokens of prompts that are read in one step.
        card_share: How much of a card the server may take, beside the CUDA context.
        sampled: The most sequences that are sampled in one step, for which the server keeps room.
        tensor_parallel: The number of ranks over which the model's own plan splits it. The step is that of one.
    """
    dtype, pool_dtype = compute_dtype_of(autocast), cache_dtype_named(cache_dtype)
    ranks = replace(RankGrid.chosen(tensor_parallel=tensor_parallel), repeats_heads=True)
    for name, count in ("chunk", chunk), ("sampled", sampled):
        if not isinstance(count, int) or count < 1:
            raise SpecError(f"{name} is a whole number, 1 at least, not {count!r}")
    if not isinstance(card_share, int | float) or not 0 < card_share <= 1:
        raise SpecError(f"the share of the card is above 0 and at most 1, such as 0.9, not {card_share!r}")

    def step(model: Module, /, *args: Any, **kwargs: Any) -> Tensor:
        tokens = _token_ids(args, kwargs)
        _state(chunk, sampled, card_share if tokens.is_cuda else None)
        _group_experts(model)
        with inferring(model, dtype, ranks):
            return _serve(model, tokens, chunk, sampled, pool_dtype, ranks.tensor)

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


def _state(chunk: int, sampled: int, card_share: float | None) -> None:
    memory = current().memory
    memory.lacks_values = "serving is modelled by its memory and time alone, and computes no real values"
    memory.assume(
        f"The server reads prompts in chunks of {chunk:,} tokens (--chunk), has fused kernels for attention and "
        f"scans, and keeps room to sample {sampled:,} sequences at once (--sampled)."
    )
    memory.assume(
        "CUDA graphs, a server's own workspaces and padded weights are not counted. In vLLM's logs they often leave "
        "up to 2 GiB less for the cache, and sometimes more."
    )
    memory.assume("The step that is timed decodes one token of each sequence, with the cache full.")
    if card_share is not None:
        memory.card_share = card_share
        memory.assume(f"The server may take {card_share * 100:g}% of the card (--card-share), and the CUDA context.")


def _group_experts(model: Module) -> None:
    """Choose grouped experts, as servers do. transformers would copy each token's if there are few tokens."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        config = vars(module).get("config")
        if hasattr(module, "num_experts") and getattr(config, transformers_private.EXPERTS, None) == "auto":
            # The user's model has the same config.
            own = vars(module)["config"] = copy.deepcopy(config, copies)
            setattr(own, transformers_private.EXPERTS, "grouped_mm")


def _serve(model: Any, tokens: Tensor, chunk: int, sampled: int, pool_dtype: torch.dtype | None, ranks: int) -> Tensor:
    recorder, config = current(), model.config.get_text_config(decoder=True)
    assert recorder.tape is not None
    forward, cache_name = _forward_of(model), str(cache_parameter(uncompiled(model).forward))

    def cache_after(prompt: Tensor) -> object:
        cache = getattr(forward(prompt), cache_name, None)
        if cache is None:
            raise SpecError(f"{type(model).__name__} returns no cache, so it cannot be served")
        _require_known_form(cache, config)
        label_cache(cache)
        return cache

    cache = cache_after(tokens[:, :1].repeat(1, _SHORT_PROMPT))
    pattern = cache if is_told_by_short_prompt(cache, _SHORT_PROMPT) else cache_after(tokens)
    mixers = _classes_that_write_cache()
    # Those passes only showed the cache's form. Of what came before this point, the weights alone count.
    for name, parameter in model.named_parameters():
        recorder.label(local_shard(parameter), PARAMETERS, name)
    annotate(recorder.tape, is_setup=True)

    pool = CachePool(pattern, tokens.shape[1], pool_dtype)
    recorder.memory.assume(pool.description())
    work_start = len(recorder.tape)
    length = min(chunk, _ROW, getattr(config, "max_position_embeddings", None) or _ROW)
    logits = forward(tokens[:1, :1].repeat(-(-chunk // max(length, 1)), length)).logits[:1, -1].clone()
    _sample(logits.repeat(sampled, 1))

    heads = max(getattr(config, "num_attention_heads", 1) // ranks, 1)
    last, decode_start = tokens[:, :1].contiguous(), len(recorder.tape)
    pool.attend_on_update(cache, heads, is_latent=bool(getattr(config, "kv_lora_rank", None)))
    chosen: Tensor = forward(last, **{cache_name: cache}).logits[:, -1].argmax(-1)
    recorder.set_steady_step(decode_start)
    _fuse(mixers, work_start)
    return chosen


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
    options: dict[str, int] = {"use_cache": True}
    if "logits_to_keep" in inspect.signature(uncompiled(model).forward).parameters:
        options["logits_to_keep"] = 1
    return partial(model, **options)


def _sample(logits: Tensor) -> None:
    """Top-p sampling, which sorts each row."""
    scores = logits.float()
    ordered, order = scores.sort(descending=True)
    ordered.masked_fill_(ordered.softmax(-1).cumsum(-1) > 1, float("-inf"))
    scores.scatter(-1, order, ordered).softmax(-1)


def _classes_that_write_cache() -> set[str]:
    """The classes of the layers that write to the cache: attention and state-space layers."""
    recorder = current()
    cached = {storage for storage, label in recorder.memory.labels.items() if label.kind == KV_CACHE}
    # The last writer counts, since a cache may keep a view of a projection's result.
    writers = {value.storage: node for node in recorder.tape or () for value in node.outputs if value.storage in cached}
    return {node.scope.type_name for node in writers.values() if node.scope is not None}


def _fuse(mixers: set[str], start: int) -> None:
    """Mark what these layers compute between their projections as inside a server's kernels, or in the pool."""
    recorder = current()
    labels, unseen = recorder.memory.labels, Label(NO_MEMORY, "")
    for node in (recorder.tape or [])[start:]:
        is_fused = node.scope is not None and node.scope.type_name in mixers
        read = {value.storage for value in node.inputs}
        for storage in {value.storage for value in node.outputs} - read:
            if is_fused or labels.get(storage, unseen).kind == KV_CACHE:
                labels[storage] = unseen
