"""`hf:` targets of diffusers."""

import json
from pathlib import Path

import diffusers
import pytest
import torch

from metatensor.workloads.hub.target import hub_target
from metatensor.workloads.model import HubOptions

pytestmark = pytest.mark.filterwarnings("ignore")

BLOCKS = dict(block_out_channels=[8], layers_per_block=1, norm_num_groups=2, sample_size=8)
UNET = BLOCKS | dict(
    _class_name="UNet2DConditionModel",
    down_block_types=["CrossAttnDownBlock2D"],
    up_block_types=["CrossAttnUpBlock2D"],
    cross_attention_dim=6,
)
SDXL = UNET | dict(addition_embed_type="text_time", addition_time_embed_dim=2, projection_class_embeddings_input_dim=20)
HEADS = dict(num_layers=1, num_attention_heads=2, attention_head_dim=12)
FLUX = HEADS | dict(_class_name="FluxTransformer2DModel", num_single_layers=1, axes_dims_rope=[4, 4, 4])
WAN = HEADS | dict(_class_name="WanTransformer3DModel", ffn_dim=8, text_dim=6)


def write(settings, folder="."):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        (SDXL, "height=8,width=8,seq=5"),
        (BLOCKS | dict(_class_name="AutoencoderKL"), "height=8,width=8"),
        (HEADS | dict(_class_name="DiTTransformer2DModel", sample_size=8), "height=8,width=8"),
        (FLUX | dict(guidance_embeds=True), "tokens=16,seq=5"),
        (WAN, "frames=3,height=8,width=8,seq=5"),
    ],
    ids=["unet", "vae", "dit", "flux", "video"],
)
def test_a_config_is_enough_for_a_training_estimate(cli, settings, sizes):
    write(settings)
    result = cli("memory", "hf:.", "--train", "--gpu", "h100", "--set", f"batch=2,{sizes}")
    real = getattr(diffusers, settings["_class_name"]).from_config(settings)
    assert result.exit_code == 0, result.output
    assert f"parameters: {real.num_parameters():,}" in result.output
    assert "The default inputs are" in result.output


@pytest.mark.parametrize("asked", [None, "bfloat16"])
def test_each_weight_has_the_dtype_that_from_pretrained_gives_it(tmp_path, asked):
    diffusers.WanTransformer3DModel.from_config(WAN).half().save_pretrained(tmp_path)
    real = diffusers.WanTransformer3DModel.from_pretrained(tmp_path, torch_dtype=asked and getattr(torch, asked))
    ours = hub_target(str(tmp_path), HubOptions(dtype=asked)).function
    assert {name: each.dtype for name, each in ours.named_parameters()} == {
        name: each.dtype for name, each in real.named_parameters()
    }


def test_a_pipeline_stands_for_its_denoiser(cli):
    write(UNET, "unet")
    Path("model_index.json").write_text(json.dumps({"unet": ["diffusers", "UNet2DConditionModel"]}))
    output = cli("memory", "hf:.", "--config", "in_channels=9").output
    assert "only the unet is counted" in output
    assert "sample: float32[batch, 9, height, width]" in output
    assert "did you mean in_channels" in cli("memory", "hf:unet", "--config", "in_chanels=9").stderr


def test_unusual_inputs_are_asked_for(cli):
    write(UNET | dict(class_embed_type="projection", projection_class_embeddings_input_dim=3))
    result = cli("memory", "hf:.")
    assert (result.exit_code, "give its own with --input" in result.stderr) == (2, True)
    specs = ["f32[1,4,8,8]", "f32[1]", "f32[1,5,6]", "class_labels=f32[1,3]"]
    assert cli("memory", "hf:.", *[f"--input={each}" for each in specs]).exit_code == 0
