"""transformers' own models, built as `hf:` targets are. `configs/` has their published hyperparameters."""

import peft
import torch
import transformers

import metatensor as mt
from metatensor.torch import fake_mode
from metatensor.workloads.hub.target import hub_target
from metatensor.workloads.model import HubOptions
from metatensor.workloads.preparation import Preparation, prepared
from metatensor.workloads.request import Request

from .figures import FOLDER
from .scripts import ROUNDS, tensor, token_ids


def _config(model):
    return str(FOLDER / "configs" / f"{model}.json")


def on_the_card(model, quantize=None):
    target = hub_target(_config(model), HubOptions(dtype="bfloat16"))
    return prepared(target, Preparation(device="cuda", quantize=quantize)).function


def fine_tuning(model, batch, seq, adapter=None):
    """AdamW on bfloat16 weights, or on float32 adapters. Batches are padded, and a step's output outlives it."""
    network = on_the_card(model)
    if adapter:
        with fake_mode():
            network = peft.get_peft_model(network, peft.get_peft_config(adapter))

    def train(network):
        optimizer = torch.optim.AdamW(network.train().parameters())
        for _ in range(ROUNDS):
            ids, mask = token_ids(network.config.vocab_size, batch, seq), token_ids(2, batch, seq)
            optimizer.zero_grad()
            output = network(input_ids=ids, attention_mask=mask, labels=ids)
            output.loss.backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()

    return mt.estimate_memory(train, network).at()


def last_token(model, cached, quantize=None):
    """The last step of a long generation, when the cache is fullest."""

    @torch.no_grad()
    def decode(network):
        config, cache = network.config, transformers.DynamicCache()
        shape = 1, config.num_key_value_heads, cached, config.head_dim
        for layer in range(config.num_hidden_layers):
            cache.update(tensor(*shape, dtype=network.dtype), tensor(*shape, dtype=network.dtype), layer)
        return network(token_ids(config.vocab_size, 1, 1), cache=cache).logits

    return mt.estimate_memory(decode, on_the_card(model, quantize)).at()


def served_weights(model, ranks):
    """One rank of tensor-parallel inference."""
    request = Request(
        f"hf:{_config(model)}",
        inputs=["input_ids=int64[1, 8]"],
        device="cuda",
        dtype="bfloat16",
        tensor_parallel=ranks if ranks > 1 else None,
    )
    return request.estimate_memory().at()
