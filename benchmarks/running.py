"""The NumPy executor beside eager PyTorch, each on one thread, and its real peak beside its plan."""

import timeit
import tracemalloc

import torch
import transformers as hf

import metatensor as mt

MODELS = {
    "gpt2": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config()), "int64[batch, seq]", torch.randint(30000, (2, 128))),
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig()), "int64[batch, seq]", torch.randint(30000, (2, 128))),
    "resnet50": (
        lambda: hf.ResNetForImageClassification(hf.ResNetConfig()),
        "float32[batch, 3, 224, 224]",
        torch.randn(2, 3, 224, 224),
    ),
}


@torch.no_grad()
def compare(name, build, spec, x):
    model = build().eval()
    program = mt.trace(model, mt.spec(spec))
    eager, ours = (min(timeit.repeat(lambda run=run: run(x), number=1, repeat=4)) for run in (model, program.run))
    tracemalloc.start()
    program.run(x)
    real = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    planned = mt.estimate_memory(program).at(**dict(zip(program.size_names, x.shape))).executor_peak
    print(
        f"{name:9} {ours * 1000:5.0f} ms, eager {eager * 1000:5.0f} ms ({ours / eager:.2f}x); peak "
        f"{real / 2**20:.1f} MiB, {real / planned - 1:+.1%} from the plan"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, case in MODELS.items():
        compare(name, *case)
