"""Running checkpoints whose weights transformers renames, merges or splits when it loads them."""

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import metatensor as mt
from metatensor.torch import fake_mode
from metatensor.torch.steps.steps import inference_step

SMALL = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2, num_hidden_layers=1)
TEXT = SMALL | dict(vocab_size=50, num_key_value_heads=2)
TOKENS, IMAGES = torch.arange(10).view(2, 5), torch.linspace(-1, 1, 2 * 3 * 8 * 8).view(2, 3, 8, 8)
# With more than ten experts, the order of their names is not that of their numbers.
MIXTRAL = hf.MixtralConfig(**TEXT, num_local_experts=12, initializer_range=0.5)


def saved_program(model, inputs, path):
    with fake_mode():
        blank = type(model)(model.config)
    mt.trace(inference_step(blank), inputs).save(path)
    return mt.load(path)


@pytest.mark.filterwarnings("error:the model has no place")
@pytest.mark.parametrize(
    ("model_class", "config", "inputs"),
    [
        (hf.ViTForImageClassification, hf.ViTConfig(**SMALL, image_size=8, patch_size=4), IMAGES),
        (hf.MixtralForCausalLM, MIXTRAL, TOKENS),
        (hf.GPTNeoXForCausalLM, hf.GPTNeoXConfig(**TEXT), TOKENS),
        (hf.NomicBertForMaskedLM, hf.NomicBertConfig(**TEXT), TOKENS),
    ],
    ids=["renamed", "merged", "head", "split"],
)
def test_a_freshly_saved_checkpoint_gives_eagers_logits(tmp_path, model_class, config, inputs):
    torch.manual_seed(0)
    model = model_class(config).eval()
    model.save_pretrained(tmp_path)
    program = saved_program(model, inputs, tmp_path / "model.mtp")
    for weights in tmp_path, load_file(tmp_path / "model.safetensors"), model.state_dict():
        np.testing.assert_allclose(
            program.run(inputs, weights=weights).logits, model(inputs).logits.detach(), atol=1e-4
        )


def test_a_missing_or_misshapen_part_is_named(tmp_path):
    model = hf.MixtralForCausalLM(MIXTRAL).eval()
    model.save_pretrained(tmp_path)
    program, file = mt.trace(model, TOKENS), tmp_path / "model.safetensors"
    weights, name = load_file(file), "model.layers.0.block_sparse_moe.experts.3.w1.weight"
    with pytest.raises(mt.RunError, match=r"do not make up .*gate_up_proj"):
        program.run(TOKENS, weights=weights | {name: torch.ones(2, 2)})
    save_file({key: each for key, each in weights.items() if key != name}, tmp_path / "short.safetensors")
    with pytest.raises(mt.RunError, match=f"lack {name}$"):
        program.run(TOKENS, weights=tmp_path / "short.safetensors")
