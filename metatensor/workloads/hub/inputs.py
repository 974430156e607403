"""The inputs that a transformers model gets when the user gives none."""

from __future__ import annotations

import inspect
import re
from typing import Any

from ..model import Omission

# The arguments through which models take images, videos and sound.
_MEDIA = re.compile(
    r"pixel_values|(image|flattened)_patches$|images$|input_(features|values)$|audio_(values|input_features)$"
)
_TILING = re.compile("grid|aspect_ratio|pixel_attention|image_position|spatial_shapes")


def default_inputs(model: Any) -> tuple[dict[str, str], dict[str, int]]:
    """Specs for a model's usual inputs, and sizes at which it is meant to work."""
    config, name = model.config, model.main_input_name
    dtype, vision = str(model.dtype).removeprefix("torch."), getattr(config, "vision_config", None) or config
    height, width = _image_size(vision)
    frames = f"{vision.num_frames}, " if getattr(vision, "num_frames", None) else ""
    images = f"{dtype}[batch, {frames}{getattr(vision, 'num_channels', 3)}, height, width]"
    bins = getattr(config, "num_mel_bins", None)
    features = getattr(config, "input_feat_per_channel", None) or getattr(config, "feature_projection_input_dim", 80)
    specs = {
        "input_ids": "int64[batch, seq]",
        "pixel_values": images,
        "input_features": f"{dtype}[batch, {bins}, frames]" if bins else f"{dtype}[batch, frames, {features}]",
        "input_values": f"{dtype}[batch, frames, {bins}]" if bins else f"{dtype}[batch, samples]",
    }
    inputs = {name: specs[name]} if isinstance(name, str) and name in specs else {}
    parameters = inspect.signature(model.forward).parameters
    if name == "input_ids" and "pixel_values" in parameters and "return_loss" in parameters:
        inputs["pixel_values"] = images.replace("batch", "images")
    elif name == "input_ids" and not _places_images(model) and (leading := _whole_images(model, "batch")):
        inputs["pixel_values"] = leading
    # A classifier on top of an encoder and a decoder makes the decoder's input from the encoder's.
    classifies = "labels" in parameters and model.get_output_embeddings() is None
    if getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in parameters and not classifies:
        inputs["decoder_input_ids"] = "int64[batch, target]"
    length = (
        getattr(config, "max_length", None)
        if name == "input_values"
        else 2 * getattr(config, "max_source_positions", 0)
    )
    return inputs, {"height": height, "width": width, "samples": 16000, "frames": length or 100}


def _image_size(vision: Any) -> tuple[int, int]:
    side = getattr(vision, "image_size", None) or 224
    height, width = side if isinstance(side, list | tuple) else (side, side)
    return height, width


def omissions(model: Any) -> list[Omission]:
    """What a model of text takes beside its default inputs."""
    if model.main_input_name != "input_ids":
        return []
    parameters, found = inspect.signature(model.forward).parameters, []
    media = [name for name in parameters if _MEDIA.match(name)]
    has_towers = any(getattr(model.config, name, None) for name in ("vision_config", "audio_config"))
    if media or has_towers:
        sentence = (
            "Only text was traced: the encoders of images and sound count with their weights, but have no activations, "
            "gradients or optimizer state."
        )
        found.append(Omission(media, f"{sentence} {_how_to_add(model, media)}".rstrip()))
    if "attention_mask" in parameters:
        sentence = "Sequences have no padding; --input 'attention_mask=int64[batch,seq]' adds a mask."
        found.append(Omission(["attention_mask"], sentence))
    return found


def _how_to_add(model: Any, media: list[str]) -> str:
    if images := _whole_images(model, "images"):
        return f"--input 'pixel_values={images}' adds images, whose tokens count in seq."
    return f"--input can give {', '.join(media)}." if media else ""


def _whole_images(model: Any, count: str) -> str | None:
    """A spec for `pixel_values`, if the model needs no other input that says how its images were cut up."""
    vision, parameters = getattr(model.config, "vision_config", None), inspect.signature(model.forward).parameters
    is_cut_up = hasattr(model.config, "image_grid_pinpoints") or any(map(_TILING.search, parameters))
    if "pixel_values" not in parameters or is_cut_up or not getattr(vision, "image_size", None):
        return None
    dtype, (height, width) = str(model.dtype).removeprefix("torch."), _image_size(vision)
    return f"{dtype}[{count},{getattr(vision, 'num_channels', 3)},{height},{width}]"


def _places_images(model: Any) -> bool:
    """Whether tokens or a mask say where in the text the images go. Otherwise each text follows one image."""
    has_token = any(getattr(model.config, name, None) is not None for name in ("image_token_id", "image_token_index"))
    return has_token or any(name.startswith("image_") for name in inspect.signature(model.forward).parameters)
