"""A small GPT-style transformer on MetaTensors. Run this file to check it, size it and run it."""

import numpy as np

import metatensor as mt
from metatensor import functional as F

VOCABULARY, POSITIONS, WIDTH, HEADS, LAYERS = 1000, 256, 128, 4, 4


def attention(x, weights):
    batch, seq, width = x.shape
    query, key, value = (part.view(batch, seq, HEADS, -1).transpose(1, 2) for part in (x @ weights["qkv"]).chunk(3, -1))
    scores = query @ key.mT / (width // HEADS) ** 0.5
    future = mt.ones(seq, seq, dtype="bool").triu(1)
    mixed = scores.masked_fill(future, float("-inf")).softmax(-1) @ value
    return mixed.transpose(1, 2).reshape(batch, seq, width) @ weights["merge"]


def transformer(tokens, weights):
    x = F.embedding(tokens, weights["tokens"]) + F.embedding(mt.arange(tokens.shape[1]), weights["positions"])
    for layer in weights["layers"]:
        x = x + attention(F.layer_norm(x, WIDTH), layer)
        x = x + F.gelu(F.layer_norm(x, WIDTH) @ layer["up"]) @ layer["down"]
    return F.layer_norm(x, WIDTH) @ weights["tokens"].T


def make_weights(make, layers=LAYERS):
    shapes = {"qkv": (WIDTH, 3 * WIDTH), "merge": (WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    blocks = [{name: make(shape) for name, shape in shapes.items()} for _ in range(layers)]
    return {"tokens": make((VOCABULARY, WIDTH)), "positions": make((POSITIONS, WIDTH)), "layers": blocks}


def main():
    tokens, weights = mt.spec("int64[batch, seq]"), make_weights(mt.empty)

    print("Does it work, and for which sizes?\n")
    report = mt.check(transformer, tokens, weights)
    print(report)

    print("\nWill it fit?\n")
    memory = mt.estimate_memory(report.program)
    print(memory)
    print(memory.at(batch=32, seq=256))
    print("largest batch in 1 GiB at seq=256:", memory.largest("batch", "1GiB", seq=256))

    print("\nCan I run it?\n")
    random = np.random.default_rng(0)
    real_weights = make_weights(lambda shape: random.normal(0, 0.05, shape).astype("float32"))
    logits = report.program.run(random.integers(VOCABULARY, size=(2, 9)), real_weights)
    print(f"logits {logits.dtype}{list(logits.shape)}, next tokens {logits[:, -1].argmax(-1)}")


if __name__ == "__main__":
    main()
