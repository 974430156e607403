"""Scripts that load a model with `from_pretrained`, against real runs on the CPU and real weights."""

import json
import shutil

import pytest
import transformers

from benchmarks.dry_run import CASES, SCRIPTS, make_models

pytestmark = pytest.mark.usefixtures("checkpoints")


@pytest.fixture(scope="module")
def saved_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    make_models(folder)
    return folder


@pytest.fixture
def checkpoints(saved_models, tmp_path):
    shutil.copytree(saved_models, tmp_path, dirs_exist_ok=True)


def printed_json(answer):
    assert answer["status"] == 0, answer
    return json.loads(answer["printed"].splitlines()[-1])


@pytest.mark.parametrize("case", ["peft", "accelerate", "diffusers", "generate"])
def test_the_peak_is_that_of_a_real_run(dry_run, real_peak, case):
    script, *arguments = CASES[case].command.split()
    answer = dry_run((SCRIPTS / script).read_text(), "--device", "cpu", "--steps", "2", arguments=arguments)
    assert answer["status"] == 0, answer
    assert answer["peak"] == pytest.approx(real_peak(*arguments), rel=0.01)


LOAD_IN_HALF = """
import json, diffusers, torch, transformers

class Wildcard(transformers.LlamaForCausalLM):
    _keep_in_fp32_modules_strict = ["layers.*.mlp"]

class Timed(diffusers.UNet2DModel):
    _keep_in_fp32_modules = ["time_embedding", "conv"]

dtypes = {}
for dtype in torch.float16, torch.bfloat16:
    models = [
        transformers.T5ForConditionalGeneration.from_pretrained("t5", dtype=dtype),
        Wildcard.from_pretrained("llama", dtype=dtype),
        Timed.from_pretrained("unet", torch_dtype=dtype),
    ]
    for model in models:
        tensors = [*model.named_parameters(), *model.named_buffers()]
        dtypes[f"{type(model).__name__} {dtype}"] = {name: str(tensor.dtype) for name, tensor in tensors}
print(json.dumps(dtypes))
"""


def test_the_same_weights_stay_in_float32_as_in_a_real_load(dry_run):
    config = transformers.T5Config(vocab_size=64, d_model=16, d_kv=4, d_ff=32, num_layers=1, num_heads=2)
    transformers.T5ForConditionalGeneration(config).save_pretrained("t5")
    real = {"__name__": __name__}
    exec(LOAD_IN_HALF, real)
    assert sum("torch.float32" in dtypes.values() for dtypes in real["dtypes"].values()) == 5
    assert printed_json(dry_run(LOAD_IN_HALF, "--device", "cpu")) == real["dtypes"]


LOAD_QUANTISED = """
import json, torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

held = []
for options in dict(load_in_4bit=True, bnb_4bit_quant_type="nf4"), dict(load_in_8bit=True):
    settings = BitsAndBytesConfig(**options)
    model = AutoModelForCausalLM.from_pretrained("llama", dtype=torch.float16, quantization_config=settings)
    layer = model.model.layers[0].mlp.up_proj
    held.append([layer.weight.device.type, sum(tensor.nbytes for tensor in layer.state_dict().values())])
    held.append(model.lm_head.weight.nbytes)
    logits = model(torch.ones(2, 16, dtype=torch.int64, device="cuda")).logits
    assert logits.shape == (2, 16, 2048)
print(json.dumps(held))
"""


def test_a_quantised_model_is_packed_on_the_card_but_for_its_head(dry_run):
    rows, columns, head = 384, 128, 2048 * 128 * 2
    # Half a byte for each weight, a float32 scale for each 64 of them, and the 16 levels.
    nf4 = rows * columns // 2 + rows * columns // 64 * 4 + 16 * 4
    # A byte for each weight, and a float32 scale for each row.
    int8 = rows * columns + rows * 4
    assert printed_json(dry_run(LOAD_QUANTISED, "--gpu", "h100")) == [["cuda", nf4], head, ["cuda", int8], head]


@pytest.mark.parametrize("width", [64, 1 << 14])
def test_weights_can_be_saved_as_the_bytes_of_a_safetensors_file(dry_run, width):
    source = f"""
        import pathlib, torch
        from safetensors.torch import load_file, save
        model = torch.nn.Linear({width}, {width}).cuda()
        pathlib.Path("w.safetensors").write_bytes(save(model.state_dict(), metadata={{"format": "pt"}}))
        model.load_state_dict(load_file("w.safetensors"))
        pathlib.Path("q.safetensors").write_bytes(save({{"packed.weight": model.weight.detach().view(torch.uint32)}}))
        assert load_file("q.safetensors")["packed.weight"].dtype == torch.uint32
    """
    assert dry_run(source)["status"] == 0
