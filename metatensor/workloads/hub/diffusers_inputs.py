"""The inputs that a model of diffusers gets when the user gives none.

Its models share the names of their arguments, and their configs hold the widths. Nothing declares the axes of the
latents, so we try the usual orders, and take the first that the model accepts.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch

from ...core.layout import Layout
from ...symbolic import MetaTensorError
from ...tensor.specs import parse_layout
from ...torch import fake_mode
from ...torch.engine.conversion import TORCH_DTYPES
from ..inputs import nested
from ..model import TargetError

_LATENT_AXES = (
    "batch, {channels}, height, width",
    "batch, {channels}, frames, height, width",
    "batch, frames, {channels}, height, width",
    "batch, tokens, {channels}",
    "batch, {channels}, length",
)
# The config's names for the width of the text encoder's output. Where it has several, the first is the outermost.
_TEXT_WIDTHS = (
    "encoder_hid_dim",
    "caption_channels",
    "joint_attention_dim",
    "text_embed_dim",
    "text_dim",
    "cap_feat_dim",
    "context_in_dim",
    "cross_attention_dim",
)


def default_inputs(
    model: Any, dtype: torch.dtype, has_inputs: bool
) -> tuple[dict[str, str], dict[str, int], list[str]]:
    """Specs for a model's usual inputs, sizes at which it works, and what that assumes."""
    floats, examples = str(dtype).removeprefix("torch."), _example_sizes(model.config)
    parameters = inspect.signature(model.forward).parameters
    main = next(iter(parameters))
    conditions = _conditions(model.config, floats, parameters)
    others = {name: spec for each in parameters for name, spec in conditions.items() if name.split(".")[0] == each}
    failures = []
    for axes in _LATENT_AXES[3:4] if "img_ids" in others else _LATENT_AXES:
        specs = {main: f"{floats}[{axes.format(channels=model.config.get('in_channels') or 3)}]"} | others
        try:
            _try(model, specs, examples)
        except Exception as error:
            failures.append(error)
            continue
        return specs, examples, _assumed(model, specs)
    if has_inputs:
        return {}, examples, []
    cause = failures[0] if isinstance(failures[0], MetaTensorError) else repr(failures[0])
    raise TargetError(
        f"{type(model).__name__} does not take the usual inputs of diffusers' models, so give its own with --input; "
        f"its arguments are {', '.join(parameters)}. With the usual ones: {cause}"
    )


def _example_sizes(config: Any) -> dict[str, int]:
    side = config.get("sample_size") or 64
    height, width = (side[0], side[-1]) if isinstance(side, list | tuple) else (side, side)
    height, width = config.get("sample_height") or height, config.get("sample_width") or width
    # Video autoencoders take one frame and then groups of four or eight. A patch of frames needs an even number.
    frames = 8 if config.get("patch_size_t") else 9
    seq = config.get("max_text_seq_length") or 77
    return dict(batch=2, height=height, width=width, frames=frames, tokens=256, length=width, seq=seq)


def _conditions(config: Any, floats: str, parameters: Any) -> dict[str, str]:
    """What a pipeline passes beside the latents. The caller keeps those that the model has arguments for."""
    specs = {"timestep": f"{floats}[batch]"}
    if "img_ids" in parameters:
        axes = len(config.get("axes_dims_rope") or range(3))
        specs |= {"img_ids": f"{floats}[tokens, {axes}]", "txt_ids": f"{floats}[seq, {axes}]"}
    if text := next(filter(None, map(config.get, _TEXT_WIDTHS)), None):
        specs["encoder_hidden_states"] = f"{floats}[batch, seq, {text[0] if isinstance(text, list | tuple) else text}]"
    if pooled := config.get("pooled_projection_dim"):
        specs["pooled_projections"] = f"{floats}[batch, {pooled}]"
    if config.get("guidance_embeds"):
        specs["guidance"] = f"{floats}[batch]"
    if config.get("num_class_embeds") or config.get("norm_type") == "ada_norm_zero":
        specs["class_labels"] = "int64[batch]"
    if config.get("addition_embed_type") == "text_time":
        # SDXL has six numbers for the image's size and crop, and its refiner five. Its pooled text is 1280 wide.
        width, each = config.get("projection_class_embeddings_input_dim"), config.get("addition_time_embed_dim")
        numbers = 5 if width - 5 * each == 1280 else 6
        specs["added_cond_kwargs.text_embeds"] = f"{floats}[batch, {width - numbers * each}]"
        specs["added_cond_kwargs.time_ids"] = f"{floats}[batch, {numbers}]"
    elif config.get("norm_type") == "ada_norm_single":
        specs["added_cond_kwargs.resolution"] = f"{floats}[batch, 2]"
        specs["added_cond_kwargs.aspect_ratio"] = f"{floats}[batch, 1]"
    where_required = {
        "encoder_attention_mask": "bool[batch, seq]",
        "added_time_ids": f"{floats}[batch, 3]",
        **dict.fromkeys(("original_size", "target_size", "crop_coords"), f"{floats}[batch, 2]"),
    }
    required = [name for name, each in parameters.items() if each.default is each.empty]
    return specs | {name: spec for name, spec in where_required.items() if name in required}


def _try(model: Any, specs: dict[str, str], sizes: dict[str, int]) -> None:
    def blank(layout: Layout) -> torch.Tensor:
        return torch.empty(list(map(int, layout.shape)), dtype=TORCH_DTYPES[layout.dtype])

    with fake_mode(), torch.no_grad():
        model(**nested({name: blank(parse_layout(spec, sizes.__getitem__)) for name, spec in specs.items()}))


def _assumed(model: Any, specs: dict[str, str]) -> list[str]:
    sentences = [f"The default inputs are {', '.join(f'{name}={spec}' for name, spec in specs.items())}."]
    if "timestep" in specs:
        sentences.append("The sizes are those of the latents, and classifier-free guidance would double the batch.")
    elif hasattr(model, "encode") and hasattr(model, "decode"):
        sentences.append("The autoencoder encodes and then decodes, without tiling or slicing.")
    return sentences
