"""Dry runs against real ones, on whichever releases of PyTorch and transformers are installed."""

import json
import runpy
import subprocess
import sys

import pytest

from benchmarks.dry_run import SCRIPTS, dry_peak, make_models, real_peak

LOADING = """
import json, sys, torch, transformers as hf
models = [
    hf.AutoModelForSeq2SeqLM.from_pretrained("t5", torch_dtype=torch.float16),
    hf.T5ForConditionalGeneration.from_pretrained("t5", torch_dtype=torch.bfloat16),
    hf.AutoModel.from_pretrained("t5"),
]
weights = [[[name, str(weight.dtype), weight.device.type] for name, weight in m.named_parameters()] for m in models]
print("weights", json.dumps(weights), file=sys.stderr)
"""
QUANTIZED = """
import torch, transformers as hf
packing = hf.BitsAndBytesConfig(load_in_4bit=True)
from peft import LoraConfig, get_peft_model
for device_map in None, "auto", {"": 0}:
    model = hf.AutoModelForCausalLM.from_pretrained("llama", quantization_config=packing, device_map=device_map)
    assert all(tensor.is_cuda for tensor in (*model.parameters(), *model.buffers()))
    assert any(weight.dtype == torch.uint8 for weight in model.parameters())
model = get_peft_model(model, LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
tokens = torch.ones(2, 16, dtype=torch.int64, device="cuda")
model(tokens, labels=tokens).loss.backward()
assert torch.distributions.Categorical(model(tokens).logits.softmax(-1)).sample().max() < 2048
assert model.generate(tokens, max_new_tokens=2).shape == (2, 18)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("models")
    make_models(made)
    return made


def dry_run(folder, source, *flags):
    (folder / "script.py").write_text(source)
    call = [sys.executable, "-m", "metatensor", "dry-run", *flags, "script.py"]
    result = subprocess.run(call, cwd=folder, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def test_trainer_is_within_a_hundredth_of_its_real_peak(folder):
    command = [str(SCRIPTS / "trainer.py")]
    dry, real = dry_peak(command, folder), real_peak(command, folder)
    print(f"Trainer: real {real:,}, dry run {dry:,}, {dry / real - 1:+.2%}")
    assert dry == pytest.approx(real, rel=0.01)


def test_weights_get_the_dtypes_and_ties_of_real_loading(folder, monkeypatch):
    import transformers as hf

    monkeypatch.chdir(folder)
    config = hf.T5Config(vocab_size=32, d_model=8, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    hf.T5ForConditionalGeneration(config).half().save_pretrained("t5")
    printed = dry_run(folder, LOADING, "--device", "cpu")
    assert f"weights {json.dumps(runpy.run_path('script.py')['weights'])}" in printed


def test_a_quantised_model_goes_to_the_card_and_is_tuned_there(folder):
    assert "fits" in dry_run(folder, QUANTIZED, "--gpu", "t4")
