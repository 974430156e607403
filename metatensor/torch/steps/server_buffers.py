"""What vLLM allocates beside the model's own tensors: workspaces, tables, and the room to sample."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, uint8
from torch.nn import Module

from ...core.memory_annotations import BUFFERS, TEMPORARIES
from ...core.servers import ServerSettings
from ...hardware import servers
from ...hardware.cards import current_card
from ...tracing.dispatch import current
from .cache_pool import CachePool
from .chunk_pass import Experts, heads_on_rank
from .tensor_parallel import Packed

_FLOAT32 = _INT32 = 4


class ServerBuffers:
    """Allocates them on the device of `tokens`. Those that stay live as long as this object."""

    def __init__(self, model: Any, tokens: Tensor, settings: ServerSettings, pool: CachePool, ranks: int) -> None:
        self._model, self._config = model, model.config.get_text_config(decoder=True)
        self._tokens, self._settings, self._pool, self._ranks = tokens, settings, pool, ranks
        self._itemsize: int = model.dtype.itemsize
        self._most_positions: int = getattr(self._config, "max_position_embeddings", None) or 0
        self._held: list[Tensor] = []

    def hold_workspaces(self, experts: Iterable[Experts]) -> None:
        """Allocate what stays for as long as the server runs."""
        config, layers, (chunk, sampled, _) = self._config, self._pool.layers, self._settings
        # Each sequence counts how often it has produced each token, and has a bit for those in its prompt.
        self._hold("counts for penalties", sampled * getattr(config, "vocab_size", 0) * (8 * _INT32 + 1) // 8)
        if layers and (getattr(config, "rope_parameters", None) or getattr(config, "rope_theta", None)):
            self._hold("rotary table", self._most_positions * layers[0].widths[1] * self._itemsize)
        # The experts of all layers share one workspace, with two rows for each token and each expert that it goes to.
        widths = [
            layer.active * (max(layer.hidden, layer.inner) + max(layer.hidden, 2 * layer.inner)) for layer in experts
        ]
        self._hold("workspace of the experts", chunk * max(widths, default=0) * self._itemsize)
        if layers and self._pool.is_latent:
            self._hold("gathered latents", self._expanded_positions * sum(layers[0].widths) * self._itemsize)
            if any(isinstance(part, Packed) for part in self._first_attention.children()):
                # Decoding multiplies by the expansion's weight in two halves, which must be dense.
                nbytes = len(layers) * layers[0].widths[0] * self._expanded_width * self._itemsize
                self._hold("dense weights of the latents", nbytes)
        if layers and self._tokens.is_cuda:
            nbytes = servers.attention_workspace_bytes(current_card(), layers[0].dtype.itemsize == 1)
            self._hold("workspace of attention", nbytes)

    @property
    def _expanded_positions(self) -> int:
        return servers.expanded_positions(self._settings, self._most_positions)

    @property
    def _expanded_width(self) -> int:
        """The features of the keys and values of all heads, without the rotated part."""
        width: int = getattr(self._config, "qk_nope_head_dim", 0) + getattr(self._config, "v_head_dim", 0)
        return heads_on_rank(self._config, self._ranks) * width

    @property
    def _first_attention(self) -> Module:
        layer: Module = dict(self._model.named_modules()).get(self._pool.layers[0].module, self._model)
        return layer

    @property
    def latent_bytes(self) -> int:
        """The keys and values into which latent attention expands a part of its cache, while it reads a prompt."""
        if not self._pool.is_latent or not self._pool.layers:
            return 0
        return self._expanded_positions * self._expanded_width * self._itemsize

    @contextmanager
    def expanding_latents(self) -> Iterator[None]:
        """A block in which the first layer of latent attention holds `latent_bytes` while it runs."""
        scratch: list[Tensor] = []

        def allocate(*_: object) -> None:
            scratch.append(self._new(TEMPORARIES, "expanded latents", self.latent_bytes))

        with ExitStack() as hooks:
            if self.latent_bytes:
                layer = self._first_attention
                hooks.enter_context(layer.register_forward_pre_hook(allocate))
                hooks.enter_context(layer.register_forward_hook(lambda *_: scratch.clear()))
            yield

    def sample(self, vocabulary: int) -> int:
        """Allocate and free the logits and their float32 copy, on which the sampler works. Returns their bytes."""
        count = min(self._settings.sampled, self._settings.chunk) * vocabulary
        logits = [self._new(TEMPORARIES, "logits", count * size) for size in (self._itemsize, _FLOAT32)]
        return sum(tensor.numel() for tensor in logits)

    def _hold(self, name: str, nbytes: int) -> None:
        if nbytes:
            self._held.append(self._new(BUFFERS, name, nbytes))

    def _new(self, kind: str, name: str, nbytes: int) -> Tensor:
        tensor = self._tokens.new_empty(nbytes, dtype=uint8)
        current().label(tensor, kind, name)
        return tensor
