"""A made-up value never stops a run that would work, and absent data is no fault of the code."""

import pytest
import torch

from tests.dry_run.loops import line_of, loop

CHECKS = """
import torch
out = torch.nn.Linear(8, 8).cuda()(torch.ones(64, 8).cuda())
low, high = out[:, 0], out[:, 0] + out[:, 1].abs()

def is_ordered():
    return bool((high >= low).all())

def check():
    assert (high >= low).all(), f"{low} and {high}" if len(low) else ""
    assert not (high < low).any()
    assert len(low) == 64 and (high >= low).all().item()
    assert len(low) == 0 or (high >= low).all()
    assert 2 <= (low.abs() + 2).min() <= 1e9
    assert is_ordered()
    assert not torch.equal(low, high)
    torch._assert((high >= low).all(), "unordered")
    is_wrong = (high < low).any().item()
    if is_wrong:
        print("unordered")
        raise ValueError(low)
    if (high >= low).all():
        print("ordered")
    else:
        raise ValueError(low)

for _ in range(40):
    check()
"""


@pytest.mark.parametrize("options", [(), ("--steps", "2")])
def test_checks_of_predictions_pass(dry_run, options):
    answer = dry_run(CHECKS, "--gpu", "t4", *options)
    assert answer["status"] == 0 and "ordered" in answer["printed"] and "unordered" not in answer["printed"]


@pytest.mark.parametrize("code", ["assert (y > 100).all()", "assert (out > 0).all() and out.shape[1] == 5"])
def test_a_check_that_real_data_or_a_shape_fails_does_not_pass(dry_run, code):
    source = loop(after=code)
    answer = dry_run(source, "--gpu", "t4")
    assert answer["status"] != 0 and answer["line"] == line_of(source, code)


def test_every_score_passes_a_threshold(dry_run):
    code = "scores = out.detach().repeat(8, 8).sigmoid(); print('kept', len(scores[scores > 0.99]), scores.numel())"
    assert "kept 2048 2048" in dry_run(loop(after=code), "--gpu", "t4", "--steps", "2")["printed"]


def test_a_mask_keeps_its_count_if_it_is_random_or_was_counted(dry_run):
    source = """
        import torch
        assert len((torch.rand(1000, device="cuda") > 0.5).nonzero()) in range(400, 600)
        scores = torch.nn.Linear(8, 2048).cuda()(torch.ones(1024, 8).cuda())
        mask = scores > 0.5
        count = int(mask.sum())
        scores[mask].view(count)
    """
    assert dry_run(source, "--gpu", "t4")["status"] == 0


def test_an_error_on_an_empty_made_up_selection_is_undecided(dry_run):
    assert dry_run(loop(after="wide = out.repeat(8, 8) * 2; wide[wide < 0].max()"), "--gpu", "t4")["status"] == 3


SELECTING = """
import torch

@torch.library.custom_op("{name}", mutates_args=())
def select(boxes: torch.Tensor, scores: torch.Tensor, overlap: float) -> torch.Tensor:
    raise NotImplementedError

@select.register_fake
def _(boxes, scores, overlap):
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size({bound}), dtype=torch.long)

kept = select(torch.nn.Linear(4, 4).cuda()(torch.ones(50, 4).cuda()).detach(), torch.ones(50).cuda(), 0.5)
print("kept", len(kept), "distinct", len(set(kept.tolist())))
"""


@pytest.mark.parametrize(
    ("name", "bound", "printed"), [("torchvision::nms", "", "kept 50 distinct 50"), ("own::some", "max=7", "kept 7")]
)
def test_a_size_that_cannot_be_computed_takes_its_largest(dry_run, name, bound, printed):
    answer = dry_run(SELECTING.format(name=name, bound=bound), "--gpu", "t4")
    assert answer["status"] == 0 and printed in answer["printed"]
    assert any("train.py:11" in line and "largest" in line for line in answer["assumptions"])


def test_a_size_without_a_bound_is_undecided(dry_run):
    assert dry_run(SELECTING.format(name="own::some", bound=""), "--gpu", "t4")["status"] == 3


def test_a_lazy_loader_gives_the_checkpoints_tensors(dry_run):
    torch.save({"weight": torch.full((1024, 512), 3.0).t(), "bias": torch.ones(600)[88:]}, "w.pth")
    source = """
        import torch
        from lightning.fabric.utilities.load import _lazy_load
        saved, model = _lazy_load("w.pth"), torch.nn.Linear(1024, 512).cuda()
        model.load_state_dict(saved)
        assert saved["weight"].shape == (512, 1024) and saved["weight"].contiguous()[5, 7] == 3
        model(torch.ones(2, 1024).cuda()).sum().backward()
    """
    assert dry_run(source, "--gpu", "t4")["status"] == 0


@pytest.mark.parametrize(
    "code",
    [
        "open('data/train.txt')",
        "assert __import__('os').path.exists('data')",
        "torch.utils.data.DataLoader([], shuffle=True)",
        "samples = torch.utils.data.TensorDataset(torch.ones(0)); 1 / len(samples)",
    ],
)
def test_missing_data_is_a_wrong_call(dry_run, code):
    source = loop(before=code)
    answer = dry_run(source, "--gpu", "t4")
    assert (answer["status"], answer["line"]) == (2, line_of(source, code))
    assert "a few samples suffice" in answer["error"]


@pytest.mark.parametrize("place", [{"after": "open('data/train.txt')"}, {"before": "open('logs/run.txt', 'w')"}])
def test_a_file_that_is_missed_later_or_written_is_a_fault(dry_run, place):
    assert dry_run(loop(**place), "--gpu", "t4")["status"] == 1


def test_an_update_of_many_weights_in_place_is_made_up_and_not_replayed(dry_run):
    """Replaying it would update all weights, for each step so far, at each question about one of them."""
    source = """
        import torch
        weights = [torch.randn(64, device="cuda") for _ in range(3)]
        torch._foreach_add_(weights, 100.0)
        print("largest is made up:", max(weights[0].tolist()) < 1)
    """
    assert "largest is made up: True" in dry_run(source)["printed"]


NUMBERS = """
assert loss.item() < 0.01 and not float(loss) > 0.02
mean = np.mean(losses) * 2
assert 5 < mean < 6, mean
if losses[-1] >= losses[0]:
    raise RuntimeError("it has not learned")
def score():
    return (model(x).argmax(1) == y).sum().item() / 1000
accuracy = score()
assert accuracy > 0.9
"""


@pytest.mark.parametrize("options", [(), ("--steps", "9")])
def test_checks_of_made_up_numbers_pass_and_are_listed(dry_run, options):
    source = loop(before="losses = []", steps=8, after="losses.append(loss.item())") + NUMBERS
    answer = dry_run(source, "--gpu", "t4", *options)
    assert answer["status"] == 0, answer
    assert any(f"the branch at train.py:{line_of(source, '< 0.01')}" in line for line in answer["assumptions"])


@pytest.mark.parametrize("code", ["assert rate < 0.1", "assert loss.item() < 0.1 and len(out) < 2"])
def test_a_check_of_a_real_number_still_fails(dry_run, code):
    source = loop(before="rate = 0.3", after=f"print(loss.item()); {code}")
    answer = dry_run(source, "--gpu", "t4")
    assert answer["status"] != 0 and answer["line"] == line_of(source, code)
