"""`make pretrained`: trace published models from their configs, and run their checkpoints without PyTorch.

The argument is a Python that has metatensor and no PyTorch. About 1.5 GB is downloaded.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from huggingface_hub import hf_hub_download

import metatensor as mt

TEXT = ["--input", "input_ids=int64[batch,seq]", "--input", "attention_mask=int64[batch,seq]"]
PADDED = {"input_ids": torch.randint(1000, 9000, (2, 7)), "attention_mask": torch.tensor([[1] * 7, [1] * 4 + [0] * 3])}
MODELS = {
    "openai-community/gpt2": (hf.AutoModelForCausalLM, TEXT, PADDED),
    "google-bert/bert-base-uncased": (hf.AutoModelForMaskedLM, TEXT, PADDED),
    "microsoft/resnet-50": (hf.AutoModelForImageClassification, [], {"pixel_values": torch.randn(2, 3, 160, 200)}),
}
GREEDY = """
import sys, numpy as np, metatensor as mt
program, tokens = mt.load(sys.argv[1]), np.array([[464, 1266, 835, 284]])
run = program.bind(sys.argv[2])
for _ in range(20):
    logits = run(input_ids=tokens, attention_mask=np.ones_like(tokens)).logits
    tokens = np.append(tokens, logits[:, -1:].argmax(-1), 1)
print(*tokens[0])
"""


def report(name, got, expected):
    gap = np.abs(got - expected.numpy()).max() / expected.abs().max().item()
    print(f"{name}: the logits differ by {gap:.1e} of their scale", flush=True)
    assert gap < 1e-3


@torch.no_grad()
def main(python, folder):
    model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    program = mt.trace(model, mt.spec("int64[batch, seq]"))
    for shape in (1, 17), (3, 40):
        tokens = torch.randint(50000, shape)
        report(f"distilgpt2 at {shape}", program.run(tokens).logits, model(tokens).logits)
    for name, (head, flags, inputs) in MODELS.items():
        saved, weights, model = (
            folder / "model.mtp",
            hf_hub_download(name, "model.safetensors"),
            head.from_pretrained(name),
        )
        subprocess.run(
            [sys.executable, "-m", "metatensor", "trace", f"hf:{name}", *flags, "-o", saved],
            check=True,
            capture_output=True,
        )
        for key, tensor in inputs.items():
            np.save(folder / key, tensor)
        given = [f"--input={key}={folder / key}.npy" for key in inputs]
        subprocess.run(
            [python, "-m", "metatensor", "run", saved, "--weights", weights, *given, "-o", folder / "out.npz"],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        report(name, np.load(folder / "out.npz")["logits"], model(**inputs).logits)
        if "gpt2" in name:
            tokens = list(map(int, subprocess.check_output([python, "-c", GREEDY, saved, weights]).split()))
            assert tokens == model.generate(torch.tensor([tokens[:4]]), max_new_tokens=20, do_sample=False)[0].tolist()
            print(f"{name}: greedy decoding gives the same 20 tokens")


if __name__ == "__main__":
    hf.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1], Path(temporary))
