"""The model's own pass over one chunk of tokens, read as the fewer and larger kernels that a server would run."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import torch

from ... import transformers_private
from ...core.memory_annotations import KV_CACHE, NO_MEMORY, TEMPORARIES, Label
from ...core.operators import Returns
from ...core.servers import AllReduce, Attention, Kernel, Pointwise, Product
from ...core.tape import Node, Storage, Value, annotate
from ...torch_private import local_shard
from ...tracing.dispatch import current
from .cache_pool import CachePool

Module = torch.nn.Module
_INDEX = re.compile(r"(?<=\.)[0-9]+(?=\.|$)")
# A block's attention or its feed-forward part, such as `model.layers.3.mlp`.
_HALF_BLOCK = re.compile(r".*?\.[0-9]+\.[^.]+")
_ACTIVE_EXPERTS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "top_k")
# The sampler reads the logits, writes them as float32, and goes over those about twice.
_SAMPLING_BYTES = 2 + 3 * 4


class Experts(NamedTuple):
    """A layer's experts as vLLM holds them: all of them on each rank, with its share of their `inner` width."""

    total: int
    active: int
    hidden: int
    inner: int
    # Of all of them on this rank.
    weights: int
    nbytes: int
    dtype: str


def heads_on_rank(config: Any, ranks: int) -> int:
    """The heads of queries."""
    return max(int(getattr(config, "num_attention_heads", 1)) // ranks, 1)


class ChunkPass:
    """`mixers` are the paths of the attention and recurrent layers, and the pass has so many `tokens`."""

    def __init__(self, model: Any, mixers: set[str], tokens: int, ranks: int) -> None:
        self._config = model.config.get_text_config(decoder=True)
        self._by_path: dict[str, Module] = dict(model.named_modules())
        self._mixers, self._tokens, self._ranks = mixers, tokens, ranks
        self._dtype: torch.dtype = model.dtype
        head = model.get_output_embeddings()
        self._head = next((path for path, module in self._by_path.items() if module is head), None)
        self.experts = {
            path: self._experts(module) for path, module in self._by_path.items() if _holds_experts(module, path)
        }
        self._nodes: list[Node] = []
        # The storages that the pass makes, each with the last call that reads it, or else the one that made it.
        self._last_uses: dict[Storage, Node] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        """A block for the pass. Afterwards, what a server's kernels keep to themselves takes no memory."""
        tape = current().tape
        assert tape is not None
        start = len(tape)
        yield
        self._nodes = tape[start:]
        labels, unseen = current().memory.labels, Label(NO_MEMORY, "")
        for node in self._nodes:
            used = [value.storage for value in node.inputs if value.storage in self._last_uses]
            self._last_uses |= dict.fromkeys([*used, *_made_by(node)], node)
        is_past_head = False
        for node in self._nodes:
            path = self._path_of(node)
            # The server makes logits only for the sequences that it samples.
            is_past_head |= path == self._head
            kernel = self._kernel_around(path)
            if kernel or path in self._mixers:
                annotate([node], is_fused=True)
            for storage in _made_by(node):
                kind, reader = labels.get(storage, unseen).kind, self._last_uses[storage]
                is_inside = kernel is not None and f"{self._path_of(reader)}.".startswith(f"{kernel}.")
                if kind == KV_CACHE or is_past_head or is_inside or (path in self._mixers and kind != TEMPORARIES):
                    labels[storage] = unseen

    @property
    def launches(self) -> int:
        """The kernels of the model's own code. One layer's scan counts as one, since decoding does without its loop."""
        scans = {node.module for node in self._nodes if node.module and node.module not in self._by_path}
        return len(scans) + sum(_launches(node) and node.module not in scans for node in self._nodes)

    def peak_bytes(self) -> int:
        """The most that the pass's own activations take."""
        labels, alive = current().memory.labels, dict[Storage, int]()
        peak = total = 0
        for node in self._nodes:
            for storage in _made_by(node):
                if storage not in labels and isinstance(storage.nbytes, int):
                    alive[storage] = storage.nbytes
                    total += storage.nbytes
            peak = max(peak, total)
            total -= sum(alive.pop(storage, 0) for storage in node.frees)
        return peak

    def kernels(self, pool: CachePool, vocabulary: int) -> tuple[Kernel, ...]:
        """The kernels of one step, in no order. Repeated layers share a name such as `layers.*.mlp`."""
        found = [*self._layers(), *self._mixing(pool), *self._collectives()]
        found.append(Pointwise("(sampling)", 0, vocabulary * _SAMPLING_BYTES))
        return tuple(kernel._replace(module=_INDEX.sub("*", kernel.module)) for kernel in found)

    def _layers(self) -> Iterator[Kernel]:
        """The products, with those of one input merged, and one fused kernel for all that lies between two."""
        products: dict[tuple[Storage, str], Product] = {}
        runs: list[list[Node]] = [[]]
        seen_experts: set[str] = set()
        for node in self._nodes:
            path = self._path_of(node)
            if experts := self._experts_around(path):
                if experts not in seen_experts:
                    seen_experts.add(experts)
                    runs.append([])
                    yield self._experts_kernel(experts)
            elif found := self._product(node):
                source, product = found
                # Only siblings are merged, as the projections of queries, keys and values are.
                parent = path.rpartition(".")[0]
                if earlier := products.get((source.storage, parent)):
                    product = product._replace(
                        module=parent,
                        weights=earlier.weights + product.weights,
                        weight_bytes=earlier.weight_bytes + product.weight_bytes,
                        token_bytes=earlier.token_bytes + product.token_bytes - self._token_bytes(source),
                    )
                else:
                    runs.append([])
                products[source.storage, parent] = product
                if product.is_head:
                    break
            elif _launches(node):
                runs[-1].append(node)
        yield from products.values()
        yield from (self._fused(run) for run in runs if run)

    def _product(self, node: Node) -> tuple[Value, Product] | None:
        """The input and the kernel, if the node multiplies tokens by its module's weight."""
        path = self._path_of(node)
        module = self._by_path[path]
        if not node.call.operator.is_product or len(node.inputs) < 2 or path in self._mixers:
            return None
        source, output = node.inputs[-2], node.outputs[0]
        nbytes = sum(local_shard(parameter).nbytes for parameter in module.parameters(recurse=False))
        if not nbytes or not source.shape or not output.shape:
            return None
        inputs, outputs = source.shape[-1], output.shape[-1]
        if not isinstance(inputs, int) or not isinstance(outputs, int):
            return None
        token_bytes, dtype = (inputs + outputs) * self._dtype.itemsize, self._product_dtype(module)
        return source, Product(path, inputs * outputs, nbytes, token_bytes, dtype, is_head=path == self._head)

    def _fused(self, run: list[Node]) -> Pointwise:
        """One kernel that reads what the calls get from outside, and writes what later calls need."""
        made = {storage for node in run for storage in _made_by(node)}
        read = {value.storage: value for node in run for value in node.inputs if value.storage not in made}
        written = {
            value.storage: value
            for node in run
            for value in node.outputs
            if value.storage in made and self._last_uses[value.storage].serial > run[-1].serial
        }
        # Weights and tables were there before the pass. A kernel reads only a little of them.
        activations = [value for value in (read | written).values() if value.storage in self._last_uses]
        return Pointwise(self._path_of(run[-1]) or "(between layers)", sum(map(self._token_bytes, activations)))

    def _mixing(self, pool: CachePool) -> Iterator[Kernel]:
        """Attention over the cache, and the updates of recurrent states."""
        heads = heads_on_rank(self._config, self._ranks)
        for layer in pool.layers:
            decoding = prompt = sum(layer.widths)
            if pool.is_latent:
                # In decoding, the latent is both the key and the value. For a prompt, it is expanded first.
                decoding += layer.widths[0]
                prompt = layer.widths[1] + sum(
                    getattr(self._config, name, 0) for name in ("qk_nope_head_dim", "v_head_dim")
                )
            flops = 2 * heads * decoding, 2 * heads * prompt
            token_bytes, is_narrow = heads * decoding * self._dtype.itemsize, layer.dtype.itemsize == 1
            yield Attention(layer.module, layer.position_bytes, token_bytes, *flops, layer.window, is_narrow)
        hidden_bytes = getattr(self._config, "hidden_size", 0) * self._dtype.itemsize
        for state in pool.states:
            # Such layers are about twice as wide as the model, and read and write that for each token.
            yield Pointwise(state.module, 4 * hidden_bytes // self._ranks, 2 * state.nbytes)

    def _collectives(self) -> Iterator[AllReduce]:
        """One for each part of the model that is split. transformers' plans may take more than a server does."""
        nodes = set(self._nodes)
        paths = [sent.after.module or "" for sent in current().memory.transfers if sent.after in nodes and sent.after]
        parts = {found[0] if (found := _HALF_BLOCK.match(path)) else path for path in paths} - {self._head}
        token_bytes = getattr(self._config, "hidden_size", 0) * self._dtype.itemsize
        return (AllReduce("(waiting for other ranks)", token_bytes, self._ranks) for _ in parts)

    def _experts(self, module: Module) -> Experts:
        config, parameters = self._config, [local_shard(parameter) for parameter in module.parameters()]
        packed = _packings_in(module)
        shapes = [packing.shape for packing in packed] or [tuple(weight.shape) for weight in parameters]
        is_list = isinstance(module, torch.nn.ModuleList)
        matrices = [shape for shape in shapes if len(shape) == (2 if is_list else 3)]
        on_rank = len(list(module.children())) if is_list else matrices[0][0]
        # transformers deals whole experts out to the ranks, which takes the same memory.
        count = on_rank * (self._ranks if getattr(module, transformers_private.IS_EXPERT_PARALLEL, False) else 1)
        weights, hidden = sum(map(prod, matrices)), getattr(config, "hidden_size", 1)
        active = next((size for name in _ACTIVE_EXPERTS if type(size := getattr(config, name, None)) is int), 1)
        nbytes, dtype = sum(weight.nbytes for weight in parameters), self._product_dtype(module)
        return Experts(count, min(active, count), hidden, weights // (3 * hidden * count), weights, nbytes, dtype)

    def _experts_kernel(self, path: str) -> Product:
        count, active, hidden, inner, weights, nbytes, dtype = self.experts[path]
        token_bytes = active * (3 * hidden + 6 * inner) * self._dtype.itemsize
        return Product(path, weights // count, nbytes // count, token_bytes, dtype, count, active)

    def _path_of(self, node: Node) -> str:
        """The node's innermost module in the model. transformers runs a scan in one that it keeps out of the tree."""
        path = node.module or ""
        while path not in self._by_path:
            path = path.rpartition(".")[0]
        return path

    def _kernel_around(self, path: str) -> str | None:
        """The module that a server runs as one kernel: the experts, or one without submodules, such as a norm."""
        is_leaf = next(self._by_path[path].children(), None) is None
        return self._experts_around(path) or (path if is_leaf else None)

    def _experts_around(self, path: str) -> str | None:
        return next((outer for outer in accumulate(path.split("."), "{}.{}".format) if outer in self.experts), None)

    def _product_dtype(self, module: Module) -> str:
        packings = _packings_in(module)
        narrow: str | None = packings[0].operand.product_dtype if packings else None
        return narrow or str(self._dtype).removeprefix("torch.")

    def _token_bytes(self, value: Value) -> int:
        """0 for a size that values decide."""
        nbytes = value.layout.nbytes
        return nbytes // self._tokens if isinstance(nbytes, int) else 0


def _packings_in(module: Module) -> list[Any]:
    """List how each quantised weight of a module and its submodules is packed."""
    return [packing for part in module.modules() for packing in getattr(part, "packings", {}).values()]


def _launches(node: Node) -> bool:
    return node.call.operator.returns is not Returns.VIEW and not node.call.operator.uninitialized


def _made_by(node: Node) -> set[Storage]:
    return {value.storage for value in node.outputs} - {value.storage for value in node.inputs}


def _holds_experts(module: Module, path: str) -> bool:
    """Whether the module has the weights of all experts of a layer, stacked or as a list of modules."""
    if isinstance(module, torch.nn.ModuleList):
        return path.endswith(".experts") and len(module) > 0
    shapes = [packing.shape for packing in getattr(module, "packings", {}).values()]
    shapes += [weight.shape for weight in module.parameters(recurse=False)]
    return (hasattr(module, "num_experts") or path.endswith(".experts")) and any(len(shape) == 3 for shape in shapes)
