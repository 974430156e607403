"""What only a GPU, or only real data, refuses is a fault of the script."""

import pytest

from tests.dry_run.loops import line_of, loop

SCALED = """
import torch
model = torch.nn.Linear(16, 16).to("cuda", torch.{})
optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
for _ in range(2):
    with torch.autocast("cuda"):
        loss = model(torch.randn(4, 16, device="cuda")).float().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""


def test_a_scaler_takes_no_bfloat16_gradients(dry_run):
    answer = dry_run(SCALED.format("bfloat16"), "--gpu", "t4")
    assert (answer["status"], answer["line"]) == (1, 8) and "bfloat16" in answer["error"]
    assert dry_run(SCALED.format("float32"), "--gpu", "t4")["status"] == 0


@pytest.mark.parametrize(
    "code",
    [
        "torch.randn(3, device='cuda', generator=torch.Generator())",
        "out.detach().normal_(generator=torch.Generator())",
        "torch.randperm(3, generator=torch.Generator('cuda'))",
    ],
)
def test_a_generator_on_the_wrong_device_is_a_fault(dry_run, code):
    source = loop(after=code)
    answer = dry_run(source, "--gpu", "t4")
    assert (answer["status"], answer["line"]) == (1, line_of(source, code)) and "generator is on" in answer["error"]


def test_a_generator_stays_on_the_card_when_it_is_copied(dry_run):
    source = """
        import copy, torch
        first = torch.Generator("cuda").manual_seed(3)
        for generator in first, first.clone_state(), copy.deepcopy(first), torch.cuda.default_generators[0]:
            torch.rand(3, 4, device="cuda", generator=generator).multinomial(1, generator=generator)
        assert copy.deepcopy(first).initial_seed() == 3
        torch.rand(3, generator=torch.Generator()).cuda()
        torch.empty(3, device="meta").normal_(generator=torch.Generator())
    """
    assert dry_run(source, "--gpu", "t4")["status"] == 0


WORKERS = """
import torch
class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return {}
model = torch.nn.Linear(4, 4).cuda()
model(torch.ones(4).cuda())
for x in torch.utils.data.DataLoader(Samples(), 2, num_workers={}):
    model(x.cuda()).sum().backward()
"""


@pytest.mark.parametrize(
    ("sample", "workers", "status"),
    [
        ("torch.ones(4).cuda()", 1, 1),
        ("torch.tensor([1.0] * 4).to('cuda')", 1, 1),
        # A worker runs its factories for real, so this one asks for the driver.
        ("torch.ones(4, device='cuda')", 1, 3),
        ("torch.ones(4).cuda()", 0, 0),
        ("torch.ones(4)", 1, 0),
    ],
)
def test_a_forked_worker_cannot_use_cuda(dry_run, sample, workers, status):
    answer = dry_run(WORKERS.format(sample, workers), "--gpu", "t4")
    assert answer["status"] == status
    assert status != 1 or "forked worker" in answer["error"]


MASKS = """
import torch
model = torch.nn.Conv2d(1, 1, 1).cuda()
images = torch.randn(4, 1, {0}, {0})
masks = (images > 0) * {1}
torch.nn.functional.binary_cross_entropy(model(images.cuda()).sigmoid(), masks.cuda(){2}).backward()
"""


@pytest.mark.parametrize(
    ("side", "scale", "then", "status"),
    [(8, 255.0, "", 1), (512, 255.0, "", 1), (8, -1.0, "", 1), (8, 1.0, "", 0), (512, 255.0, " / 255", 0)],
)
def test_real_targets_of_a_binary_cross_entropy_are_probabilities(dry_run, side, scale, then, status):
    answer = dry_run(MASKS.format(side, scale, then), "--gpu", "t4")
    assert answer["status"] == status
    assert status == 0 or f"target {scale:g}" in answer["error"]
