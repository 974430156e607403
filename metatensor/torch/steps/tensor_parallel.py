"""Splitting a model's layers over ranks with DTensor, as its own plan says.

A transformers model is split by that library's styles, as `from_pretrained` would split it. Any other model is split by
PyTorch's `parallelize_module`.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable
from math import gcd
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import torch

from ...symbolic import SpecError, UndecidedError
from ...torch_private import RELEASE, local_shard
from ...tracing.dispatch import current
from ...transformers_private import is_before, version
from .split_plans import Entry, plan_of, require_even_split

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor.parallel import ParallelStyle

Module = torch.nn.Module
# transformers' styles for the weights of experts, which it deals out whole, and for the module that holds them.
_EXPERT_WEIGHT, _EXPERTS = "grouped_gemm", "ep_dispatch_experts"
# The styles that leave a layer's weight whole. Some sum a gradient over the ranks.
_WHOLE = ("replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj")


@runtime_checkable
class Packed(Protocol):
    """A module whose weights are quantised. DTensor cannot split those, so it makes its own shards."""

    packings: dict[str, Any]

    def keep_shard(self, name: str, axis: int, count: int) -> None:
        """Keep the first of `count` parts of a weight, along one of its axes."""


def split_layers(model: Module, mesh: DeviceMesh, like_server: bool = False) -> None:
    """Change the model in place to what one rank of the mesh holds."""
    entries, ties = plan_of(model, _vocabulary_plan(model) if like_server else {}), _ties_of(model)
    if like_server:
        entries = _repeat_scarce_heads(model, entries, mesh.size())
    frozen = [name for name, weight in model.named_parameters() if not weight.requires_grad]
    library = _TransformersStyles.of(model, mesh)
    for entry in entries:
        if _keeps_output_split(entry.style) and entry.weight is None:
            require_even_split(model, entry, mesh.size())
        for part in _adapters_of(entry, mesh.size()) if hasattr(entry.module, "base_layer") else [entry]:
            if part.style == _EXPERT_WEIGHT:
                _deal_out_experts(part, mesh.size())
            elif isinstance(part.module, Packed) and part.style != _EXPERTS:
                _split_packed(part, mesh)
            elif library is not None and isinstance(part.style, str):
                library.apply(part)
            else:
                _split_with_pytorch(part, mesh)
    _tie_again(model, ties)
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)


def _vocabulary_plan(model: Any) -> dict[str, object]:
    """The styles by which a server splits the embedding and the output layer, whatever the model's plan says."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    styles: dict[object, object] = {}
    if isinstance(embedding, torch.nn.Embedding) and not isinstance(embedding, Packed):
        styles[embedding] = "embedding_rowwise"
    if isinstance(head, torch.nn.Linear):
        styles[head] = "colwise_rep" if is_before(5, 27) else "colwise_gather_output"
    return {path: styles[module] for path, module in model.named_modules() if module in styles}


def _repeat_scarce_heads(model: Module, entries: list[Entry], count: int) -> list[Entry]:
    """With more ranks than heads of keys and values, leave one such head in each layer. Returns the other entries.

    Those projections then need no collective, as long as no gradient flows through them.
    """
    others, sharers = [], {}
    for entry in entries:
        attention = model.get_submodule(entry.path.rpartition(".")[0])
        heads = _scarce_heads(attention, entry, count)
        if heads is None:
            others.append(entry)
            continue
        for name in ["weight"] if entry.module.bias is None else ["weight", "bias"]:
            _keep_part(entry.module, name, 0, heads)
        sharers[attention] = count // heads
    for attention, ranks in sharers.items():
        vars(attention)["num_key_value_groups"] //= ranks
        current().memory.assume(f"There are too few heads of keys and values, so {ranks} ranks hold each, as in vLLM.")
    return others


def _scarce_heads(attention: Module, entry: Entry, count: int) -> int | None:
    """The heads of a projection, if they are fewer than the ranks and each can serve as many ranks as any other."""
    width, queries_per_head = getattr(attention, "head_dim", None), vars(attention).get("num_key_value_groups")
    if not isinstance(entry.module, torch.nn.Linear) or not _keeps_output_split(entry.style):
        return None
    if not width or not queries_per_head or entry.module.out_features % width:
        return None
    heads: int = entry.module.out_features // width
    return heads if heads < count and count % heads == 0 and queries_per_head % (count // heads) == 0 else None


def _pytorchs_style(style: object) -> ParallelStyle | None:
    """The style itself, or the one that does to tensors what transformers' of this name does."""
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, SequenceParallel

    if isinstance(style, ParallelStyle):
        return style
    if style in ("colwise", "unit_colwise"):
        return ColwiseParallel()
    if style in ("colwise_gather_output", "colwise_rep", "embedding_colwise"):
        return ColwiseParallel(output_layouts=Replicate())
    if style in ("rowwise", "unit_rowwise"):
        return RowwiseParallel()
    if style in ("rowwise_split_input", "rowwise_rep", "embedding_rowwise"):
        return RowwiseParallel(input_layouts=Replicate())
    return SequenceParallel(use_local_output=True) if style == "sequence_parallel" else None


def _keeps_output_split(style: object) -> bool:
    from torch.distributed.tensor.parallel import ColwiseParallel

    # The "unit" styles repeat heads on several ranks where there are too few.
    found = None if style == "unit_colwise" else _pytorchs_style(style)
    return isinstance(found, ColwiseParallel) and found.output_layouts[0].is_shard()


def _takes_input_split(style: object) -> bool:
    from torch.distributed.tensor.parallel import RowwiseParallel

    found = _pytorchs_style(style)
    return isinstance(found, RowwiseParallel) and found.input_layouts[0].is_shard()


def _adapters_of(entry: Entry, count: int) -> list[Entry]:
    """Entries for the halves of LoRA adapters that meet a split tensor, and so are split too, as in peft."""
    wrapper: Any = entry.module
    halves: Iterable[Module] = ()
    if entry.style == _EXPERTS:
        _deal_out_adapters(wrapper, count)
    elif _keeps_output_split(entry.style) or entry.style == "unit_colwise":
        halves = wrapper.lora_B.values()
    elif _takes_input_split(entry.style):
        halves = wrapper.lora_A.values()
    return [Entry(entry.path, half, entry.style, entry.weight) for half in halves]


def _split_with_pytorch(entry: Entry, mesh: DeviceMesh) -> None:
    from torch.distributed.tensor.parallel import parallelize_module

    if entry.style in _WHOLE:
        return
    style = _pytorchs_style(entry.style)
    if style is None and is_before(5, 27):
        raise UndecidedError(f"the style {entry.style!r} for {entry.path} is not modelled on transformers {version()}")
    if style is None:
        raise SpecError(f"the plan's style {entry.style!r} for {entry.path} is not known; try colwise or rowwise")
    if entry.weight is not None:
        raise SpecError(f"the plan names the parameter {entry.path}.{entry.weight}; name its layer instead")
    # Each rank has its own copy to take a shard of. Before 2.10, that shard would keep the whole weight alive.
    options: dict[str, Any] = {"src_data_rank": None} if RELEASE >= (2, 10) else {}
    try:
        parallelize_module(entry.module, mesh, style, **options)
    except NotImplementedError as error:
        raise SpecError(f"{entry.path} is a {type(entry.module).__name__}, which its style cannot split") from error


def _split_packed(entry: Entry, mesh: DeviceMesh) -> None:
    """Split a quantised layer, which computes on its own shard while DTensor moves its input and output."""
    from torch.distributed.tensor import Partial, Shard, parallel

    if entry.style in _WHOLE:
        return
    module, count, style = entry.module, mesh.size(), _pytorchs_style(entry.style)
    if not isinstance(module, torch.nn.Linear) or not isinstance(
        style, parallel.ColwiseParallel | parallel.RowwiseParallel
    ):
        raise UndecidedError(f"the style {entry.style!r} is not modelled for the quantised {entry.path}")
    is_colwise = isinstance(style, parallel.ColwiseParallel)
    _keep_part(module, "weight", 0 if is_colwise else 1, count)
    if is_colwise and module.bias is not None:
        _keep_part(module, "bias", 0, count)
    before = parallel.PrepareModuleInput(
        input_layouts=style.input_layouts,
        desired_input_layouts=style.desired_input_layouts if is_colwise else Shard(-1),
        use_local_output=True,
    )
    after = parallel.PrepareModuleOutput(
        output_layouts=Shard(-1) if is_colwise else Partial(),
        desired_output_layouts=style.output_layouts,
        use_local_output=style.use_local_output,
    )
    for move in before, after:
        parallel.parallelize_module(module, mesh, move)


class _TransformersStyles:
    """Applies transformers' styles. They ask it for meshes, as they would ask that library's own manager."""

    def __init__(self, styles: Any, config: object, mesh: DeviceMesh) -> None:
        self._styles, self._config, self._mesh = styles, config, mesh
        self._unit_meshes: dict[int, DeviceMesh] = {}

    @classmethod
    def of(cls, model: Module, mesh: DeviceMesh) -> _TransformersStyles | None:
        """None for a model of another library, or for a version of transformers that does not use DTensor."""
        styles = getattr(sys.modules.get("transformers.distributed.parallel_utils"), "ALL_PARALLEL_STYLES", None)
        configs = (getattr(module, "config", None) for module in model.modules())
        config: Any = next((found for found in configs if hasattr(found, "get_text_config")), None)
        return None if styles is None or config is None else cls(styles, config.get_text_config(), mesh)

    def get_unit_mesh(self, heads: int) -> DeviceMesh:
        """The ranks as groups that hold the same heads."""
        mesh = self._mesh
        groups = gcd(heads, mesh.size())
        if groups not in self._unit_meshes:
            ranks, names = mesh.mesh.reshape(groups, -1), ("tp", "unit_replicate")
            self._unit_meshes[groups] = type(mesh)(mesh.device_type, ranks, mesh_dim_names=names)
        return self._unit_meshes[groups]

    def apply(self, entry: Entry) -> None:
        """Split a module's parameters and wrap its `forward`, or split the one weight that the entry names."""
        if entry.style not in self._styles:
            raise SpecError(f"the plan's style {entry.style!r} for {entry.path} is not one of transformers'")
        style, module, mesh = self._styles[entry.style], entry.module, self._mesh
        if entry.style == _EXPERTS:
            style.install_forward(module, mesh, tp_mesh=mesh, ep_implementation="all_reduce")
        else:
            whole = [name for name, weight in module.named_parameters(recurse=False) if local_shard(weight) is weight]
            for name in [entry.weight] if entry.weight else whole:
                style.shard_param(module, name, mesh, config=self._config, mesh_manager=self)
            if entry.weight is None:
                style.install_forward(module, mesh, config=self._config, mesh_manager=self)


def _keep_part(module: Module, name: str, axis: int, count: int) -> None:
    """Leave the first rank's part of a weight in the module, as a plain tensor."""
    if isinstance(module, Packed) and name in module.packings:
        module.keep_shard(name, axis, count)
        return
    whole = module.get_parameter(name)
    part = whole.detach().chunk(count, axis)[0].clone(memory_format=torch.contiguous_format)
    setattr(module, name, torch.nn.Parameter(part, whole.requires_grad))


def _deal_out_experts(entry: Entry, count: int) -> None:
    """Keep one rank's experts as plain tensors, since adapters could not take DTensors."""
    experts = getattr(entry.module, str(entry.weight)).shape[0]
    if experts % count:
        raise SpecError(f"{count} ranks cannot share the {experts} experts of {entry.path} evenly")
    current().memory.assume(
        f"Each rank holds {experts // count} of a layer's {experts} experts, by the model's plan for expert "
        "parallelism, and their results are summed over the ranks."
    )
    _keep_part(entry.module, str(entry.weight), 0, count)
    vars(entry.module).update(num_experts=experts // count, _is_expert_parallel=True)


def _deal_out_adapters(wrapper: Any, count: int) -> None:
    """Keep one rank's part of the pair of matrices in which peft holds all experts' adapters."""
    wrapper.num_experts //= count
    for axis, halves in enumerate((wrapper.lora_A, wrapper.lora_B)):
        for half in halves.values():
            _keep_part(half, "weight", axis, count)


def _ties_of(model: Module) -> list[list[str]]:
    names: dict[torch.Tensor, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    return [tied for tied in names.values() if len(tied) > 1]


def _tie_again(model: Module, ties: list[list[str]]) -> None:
    """Tie the weights again, after each layer has made a shard of its own."""
    for first, *others in ties:
        kept = model.get_parameter(first)
        for name in others:
            if getattr(model.get_parameter(name), "placements", None) != getattr(kept, "placements", None):
                raise SpecError(f"{first} and {name} are tied, and the plan splits them in different ways")
            path, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(path), attribute, kept)
