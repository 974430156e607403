"""Made-up texts of uneven length, and a small language model, for the scripts in this folder."""

import random

import torch
from torch import nn

VOCABULARY = 512


def texts(count, longest=64, rare=(), seed=0):
    """`rare` has the lengths of a few more, which lie somewhere in the middle."""
    drawn = random.Random(seed)
    lengths = [drawn.randint(8, longest) for _ in range(count)]
    lengths[count // 2 : count // 2] = rare
    return [torch.arange(length) % VOCABULARY for length in lengths]


def pad(rows):
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


def language_model(width=64):
    return nn.Sequential(
        nn.Embedding(VOCABULARY, width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, VOCABULARY)
    )


def loss_of(model, ids):
    return nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
