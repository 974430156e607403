"""Inputs that are inferred. Eager runs each on the inferred specs."""

import contextvars
import json
import pickle
import shlex
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from metatensor.symbolic import SpecError, UndecidedError
from metatensor.workloads.kept_guesses import KeptGuesses, kept_guesses
from metatensor.workloads.request import Request


class Attention(nn.Module):
    def forward(self, q, k, v):
        return (q.bmm(k.transpose(1, 2))).softmax(-1).bmm(v)


class Guarded(nn.Module):
    def forward(self, image, steps, scale: float):
        if image.ndim != 4 or image.shape[1] != 5:
            raise ValueError("five channels")
        return F.avg_pool2d(image, 1) + F.embedding(steps, torch.ones(9, 5)).t().t()[:, :, None, None] * scale


class Conditioned(nn.Module):
    def forward(self, image, step):
        return F.conv2d(image, torch.ones(8, 3, 1, 1)) + F.embedding(step, torch.ones(9, 8))[:, :, None, None]


class EarlyReturn(nn.Module):
    def forward(self, scores, labels):
        kept = labels != -100
        return F.nll_loss(scores[kept], labels[kept]) if len(labels[kept]) else torch.tensor(0.0)


class Levels(nn.Module):
    def forward(self, levels: list[torch.Tensor]):
        fine, middle, coarse = levels
        return F.linear(fine + middle + coarse, torch.ones(2, 7))


class Optional(nn.Module):
    def forward(self, ids=None, mask=None):
        return F.embedding(ids, torch.ones(9, 4)).cumsum(1).flatten(2).sum(2)


class Recurrent(nn.LSTM):
    def forward(self, x, hidden):
        return super().forward(x, hidden)


class Pooled(nn.Linear):
    def forward(self, x, lengths):
        return (super().forward(x) * (torch.arange(x.shape[0])[:, None] < lengths)[..., None]).sum(0)


class Denoiser(nn.Conv2d):
    def forward(self, x, t, y):
        return super().forward(x) + (t[:, None] + F.embedding(y, torch.ones(9, 8)))[:, :, None, None]


class GraphLayer(nn.Linear):
    def forward(self, x, edge_index):
        source, target = edge_index
        return x.index_add(0, target, super().forward(x)[source])


class Segmenter(nn.Conv2d):
    def forward(self, batch):
        image, labels = batch
        return F.cross_entropy(super().forward(image), labels)


class Recommender(nn.Linear):
    def forward(self, user, item, dense):
        table = torch.ones(9, 4)
        return super().forward(torch.cat([F.embedding(user, table), F.embedding(item, table), dense], 1))


class Contrastive(nn.Conv2d):
    def forward(self, image, text):
        return super().forward(image).mean((2, 3)) @ F.embedding(text, torch.ones(9, 8)).mean(1).t()


class Difference(nn.Linear):
    def forward(self, x, t):
        return super().forward(x) - t


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (nn.Linear(7, 2).half(), ["input=float16[batch,7]"]),
        (nn.Conv2d(1, 4, 1), ["input=float32[batch,1,height,width]"]),
        (nn.Conv3d(2, 4, 1), ["input=float32[batch,2,depth,height,width]"]),
        (nn.GRU(6, 4), ["input=float32[seq,batch,6]"]),
        (
            Attention(),
            ["q=float32[batch,seq,features]", "k=float32[batch,k_seq,features]", "v=float32[batch,k_seq,v_features]"],
        ),
        (Guarded(), ["image=float32[batch,5,height,width]", "steps=int64[batch]", "scale=1.0"]),
        (Conditioned(), ["image=float32[batch,3,height,width]", "step=int64[batch]"]),
        (EarlyReturn(), ["scores=float32[batch,features]", "labels=int64[batch]"]),
        (Levels(), [f"levels.{item}=float32[batch,7]" for item in range(3)]),
        (Optional(), ["ids=int64[batch,seq]"]),
        (Recurrent(6, 4), ["x=float32[seq,batch,6]", "hidden.0=float32[1,batch,4]", "hidden.1=float32[1,batch,4]"]),
        (Pooled(6, 4), ["x=float32[seq,batch,6]", "lengths=int64[batch]"]),
        (Denoiser(3, 8, 1), ["x=float32[batch,3,height,width]", "t=float32[batch]", "y=int64[batch]"]),
        (GraphLayer(4, 4), ["x=float32[nodes,4]", "edge_index=int64[2,edges]"]),
        (Segmenter(3, 5, 1), ["batch.0=float32[batch,3,height,width]", "batch.1=int64[batch,height,width]"]),
        (Recommender(11, 1), ["user=int64[batch]", "item=int64[batch]", "dense=float32[batch,3]"]),
        (Contrastive(3, 8, 1), ["image=float32[batch,3,height,width]", "text=int64[text_batch,seq]"]),
        (Difference(6, 4), ["x=float32[batch,6]", "t=float32[batch,4]"]),
        (nn.LazyConv2d(4, 1), ["input=float32[batch,3,height,width]"]),
    ],
    ids=lambda item: type(item).__name__,
)
def test_the_most_general_input_is_found(model, expected):
    from benchmarks.inferred_inputs import run_in_eager

    report = Request(model).check()
    assert not report.errors and shlex.split(report.assumptions[0].splitlines()[1])[1::2] == expected
    run_in_eager(model, report)


def test_a_fault_at_every_input_is_undecided_and_shown():
    with pytest.raises(UndecidedError) as raised:
        Request(nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(5, 2, 1))).check()
    first, place, *_, last = str(raised.value).splitlines()
    assert "ShapeError: convolution" in first and place.startswith("  in 1 (Conv2d)")
    assert last == "  --input 'input=float32[batch,channels,height,width]'"


def test_what_a_model_prints_for_the_inputs_that_are_tried_is_not_shown(capsys):
    class Talking(nn.Linear):
        def forward(self, x):
            print(x.ndim)
            return super().forward(x)

    Request(Talking(4, 2)).check()
    assert set(capsys.readouterr().out.split()) == {"2"}


def test_the_keys_of_a_dictionary_are_those_that_the_source_reads():
    class Keyed(nn.Module):
        def forward(self, batch):
            batch["text"] = F.embedding(batch["tokens"], torch.ones(9, 8)).transpose(1, 2).mean(2)
            return torch.cat([F.conv2d(batch["image"], torch.ones(8, 3, 1, 1)).mean((2, 3)), batch["text"]], 1)

    stated = Request(Keyed()).check().assumptions[0].splitlines()[1]
    assert shlex.split(stated)[1::2] == ["batch.tokens=int64[batch,seq]", "batch.image=float32[batch,3,height,width]"]


def test_a_loss_without_inputs_is_told_those_of_the_model():
    with pytest.raises(
        SpecError, match=r"works with --input 'input=float32\[batch,4\]'; give that, and then the labels"
    ):
        Request(nn.Linear(4, 2), train=True, loss="cross_entropy").check()


def test_the_commands_use_the_inferred_names(cli):
    Path("conv.py").write_text("from torch import nn\ndef make(): return nn.Conv2d(3, 4, 8)")
    result = cli("check", "conv.py:make", "--dim", "height<=4")
    assert result.exit_code == 1 and "These work too: --input 'input=float32[3," in result.stdout
    sized = ["memory", "conv.py:make", "--set", "batch=2,height=9,width=9", "--json", "--no-measure"]
    inferred = json.loads(cli(*sized).stdout)
    stated = json.loads(
        cli(*sized, *shlex.split("\n".join(inferred["assumptions"]).partition("tracing:\n")[2].splitlines()[0])).stdout
    )
    assert inferred["peak"] == stated["peak"] and inferred["inputs"] == {"input": "float32[batch, 3, height, width]"}


def test_a_watched_target_keeps_its_guess_only_while_that_works(tmp_path):
    guesses, file = KeptGuesses(), tmp_path / "edited.py"

    def saved(layers):
        file.write_text(f"from torch import nn\nnet = nn.Sequential({layers})")
        guesses.earlier |= pickle.loads(pickle.dumps(guesses.found))
        context = contextvars.copy_context()
        context.run(kept_guesses.set, guesses)
        return context.run(Request(f"{file}:net").resolve).assumptions[0]

    assert "by tracing:\n--input 'input=float32[batch,4]'" in saved("nn.Linear(4, 2)")
    assert "earlier save:\n--input 'input=float32[batch,16]'" in saved("nn.Linear(16, 2)")
    assert "by tracing:\n--input 'input=float32[batch,3,height,width]'" in saved("nn.Conv2d(3, 2, 1)")
    with pytest.raises(UndecidedError, match=r"(?s)ShapeError: convolution.*The search was short"):
        saved("nn.Conv2d(3, 2, 1), nn.Conv2d(5, 2, 1)")
    assert "earlier save" in saved("nn.Conv2d(3, 2, 1), nn.ReLU()")
