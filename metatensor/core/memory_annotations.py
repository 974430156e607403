"""What a front end knows about a trace's memory that its operators do not show."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..runtime.locations import SourceLocation
from ..symbolic import Size
from .cards import Card
from .devices import Device
from .layout import Layout
from .servers import Server
from .tape import Node, Storage

# What memory is for. These are the keys of a breakdown.
PARAMETERS = "parameters"
BUFFERS = "buffers"
INPUTS = "inputs"
ACTIVATIONS = "activations"
KV_CACHE = "kv cache"
GRADIENTS = "gradients"
STATE = "optimizer state"
TEMPORARIES = "temporaries"
KINDS = (PARAMETERS, BUFFERS, INPUTS, ACTIVATIONS, KV_CACHE, GRADIENTS, STATE, TEMPORARIES)
# For a storage that eager code does without, such as an operand that NumPy casts in small pieces.
NO_MEMORY = ""
# The libraries that can be allowed TF32: for products, and for convolutions and recurrent layers.
CUBLAS, CUDNN = "cuBLAS", "cuDNN"
# The assumption of a trace that met `torch.compile` and was not to schedule it. A saved program keeps it.
SIZED_AS_EAGER = "Code under torch.compile is sized as eager code."
EAGER_CHECKPOINTS = "Checkpoints in the compiled code that is sized as eager save no memory here."


class Label(NamedTuple):
    """What a storage is for: one of `KINDS` or `NO_MEMORY`, and a name such as `fc.weight:grad`."""

    kind: str
    name: str


class ModelledBuffer(NamedTuple):
    """Memory that is held from start to end and that no operator allocates, such as DDP's buckets."""

    name: str
    kind: str
    nbytes: Size
    device: Device


class Overhead(NamedTuple):
    """Memory on a GPU that no tensor accounts for, and where the figure comes from. It is modelled, not measured."""

    name: str
    nbytes: int
    source: str


class AllocatorCall(NamedTuple):
    """What the code tells the GPUs' allocator. With neither a fraction nor settings, it is `empty_cache`."""

    # None at the start of the program.
    after: Node | None
    # The share of the card that may be reserved from here on.
    fraction: float | None = None
    # New settings, in the syntax of `PYTORCH_ALLOC_CONF`.
    settings: str | None = None


class Transfer(NamedTuple):
    """A collective among GPUs. It passes `nbytes` once around the ring of its ranks."""

    after: Node | None
    nbytes: Size
    ranks: int
    # Whether kernels run on in the meantime.
    overlaps: bool


class Unfollowed(NamedTuple):
    """A part of the model that the trace stepped over, such as an unknown operator."""

    reason: str
    place: SourceLocation
    # Whether the graph has tensors in place of all its results, so that their memory is counted.
    has_results: bool


class PackedOperand(NamedTuple):
    """How a product's kernel reads a quantised weight."""

    # With its scales.
    bytes_per_weight: float
    # "float8" or "int8" if the input is quantised too, and the product runs at that rate.
    product_dtype: str | None = None
    # For more rows of input than these, the library dequantises the weight after all.
    most_rows: int | None = None


@dataclass
class MemoryAnnotations:
    """A front end fills these in during a trace. What concerns a single node stands on that `Node`."""

    # The settings that the allocator got before CUDA started, in turn. None leaves them to this process's variables.
    allocator_settings: list[str] | None = None
    allocator_calls: list[AllocatorCall] = field(default_factory=list)
    labels: dict[Storage, Label] = field(default_factory=dict)
    modelled_buffers: list[ModelledBuffer] = field(default_factory=list)
    # The library whose kernels eager code would run, if it is not PyTorch.
    library: str | None = None
    # The batches that add up in the steady step, where the last one that was traced stands for the rest too.
    passes: int | None = None
    transfers: list[Transfer] = field(default_factory=list)
    # The libraries that may compute in TF32 where they get float32.
    tf32: tuple[str, ...] = (CUDNN,)
    # The card that `cuda` meant, if the user chose one.
    card: Card | None = None
    # For a trace of `serve_step`.
    server: Server | None = None
    # What the user did not state and we chose, or cannot model, in short sentences.
    assumptions: list[str] = field(default_factory=list)
    # What libraries hold on each GPU beside PyTorch's allocator, such as NCCL's buffers.
    overheads: list[Overhead] = field(default_factory=list)
    # The most positions that the model's config allows, by the name of the size that counts them.
    position_limits: dict[str, int] = field(default_factory=dict)
    # For quantised weights, how many of the model's parameters each storage stands for.
    logical_counts: dict[Storage, int] = field(default_factory=dict)
    # The dense weights that only stand for packed ones in a product.
    packed_operands: dict[Storage, PackedOperand] = field(default_factory=dict)
    # Why the graph must not be run or saved, if some of its operators only stand in for others' memory.
    lacks_values: str | None = None
    unfollowed: list[Unfollowed] = field(default_factory=list)
    # The storages that `contiguous` did not copy, as it would with other strides.
    found_contiguous: set[Storage] = field(default_factory=set)
    # Whether random numbers that differ in each call were drawn outside the graph, so that it serves one run alone.
    holds_one_draw: bool = False
    # What takes the caller's generators past those draws. The trace has put them back.
    generator_advances: list[Callable[[], None]] = field(default_factory=list)
    # Whether Inductor's schedules take the place of compiled code, which only a trace at plain sizes can have.
    schedules_regions: bool = False
    # How many times one did, and why the first region that stayed eager did.
    compiled_regions: int = 0
    left_eager: str | None = None
    # The indices of the first embedding that a schedule has replaced. They tell how many tokens a batch has.
    compiled_lookup: Layout | None = None

    def assume(self, sentence: str) -> None:
        """Add to the assumptions, unless it is among them."""
        if sentence not in self.assumptions:
            self.assumptions.append(sentence)
