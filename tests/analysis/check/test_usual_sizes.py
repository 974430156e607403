import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import metatensor as mt


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.positions = nn.Conv2d(1, 4, 8, 8), nn.Parameter(torch.zeros(1, 17, 4))

    def forward(self, x):
        x = self.embed(x).flatten(2).transpose(1, 2)
        x = torch.cat([x[:, :1], x], 1)
        return x + self.positions[:, : x.shape[1]]


def classifier(*layers, features):
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, 2))


MNIST = classifier(nn.Conv2d(1, 1, 3), nn.Conv2d(1, 2, 3), nn.MaxPool2d(2), features=288)
STRIDED = classifier(*[nn.Conv2d(1, 1, 3, 2, 1) for _ in range(5)], features=49)


@pytest.mark.parametrize(
    ("model", "text", "side"),
    [
        (MNIST, "(h // 2 - 2)*(w // 2 - 2) == 144", 28),
        (STRIDED, "((h + 31) // 32)*((w + 31) // 32) == 49", 224),
        (Patches(), "(h // 8)*(w // 8) <= 16", 32),
    ],
)
def test_a_constraint_on_an_image_is_short_and_has_a_usual_example(model, text, side):
    needed = mt.check(model, mt.spec("float32[b, 1, h, w]")).requirements[-1]
    assert needed.text == text
    assert needed.nearest == [{"b": 2, "h": side, "w": side}]
    model(torch.zeros(2, 1, side, side))
    assert needed.counterexample["h"] == needed.counterexample["w"]
    with pytest.raises(RuntimeError):
        model(torch.zeros(2, 1, needed.counterexample["h"], needed.counterexample["w"]))


@given(st.lists(st.integers(-4, 4), min_size=5, max_size=5), st.integers(1, 9), st.integers(1, 9))
def test_a_product_that_prints_in_factors_keeps_its_value(numbers, height, width):
    first, second, factor, constant, limit = numbers
    for formula in (
        lambda h, w: factor * (h + first) * (w // 2 + second) + constant,
        lambda h, w: factor * (h + first) * (w + second) >= limit,
    ):
        assert eval(str(formula(*mt.dims("h w"))), {"h": height, "w": width}) == formula(height, width)
