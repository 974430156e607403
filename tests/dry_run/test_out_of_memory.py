"""Scripts that catch running out of memory, and those that do not."""

import pytest

# A step holds three tensors of a third of a GiB for each unit of `size`, so 14 fits a T4 and 15 does not.
TRAINING = """\
import sys, torch
model = torch.nn.Sequential(torch.nn.Linear(8, 1 << 13), torch.nn.Tanh(), torch.nn.Linear(1 << 13, 8)).cuda()
optimizer = torch.optim.Adam(model.parameters())
def train(size):
    for step in range(3):
        optimizer.zero_grad()
        model(torch.empty(size * 11_000, 8, device="cuda")).sum().backward()
        optimizer.step()
        print("trained at", size)
"""
HALVING = """\
for size in 64, 32, 16, 8, 4:
    try:
        train(size)
        break
    except torch.OutOfMemoryError:
        torch.cuda.empty_cache()
"""
# Its first try leaves a workspace of cuBLAS's in a large segment, which then serves no more than 10.
ACCELERATE = "from accelerate import find_executable_batch_size\nfind_executable_batch_size(train, 20)()"


def warned(answer, words):
    return any(words in warning for warning in answer["warnings"])


@pytest.mark.parametrize(("backing_off", "size", "failures"), [(HALVING, 8, 3), (ACCELERATE, 10, 5)], ids=["own", "hf"])
def test_a_script_that_catches_the_error_backs_off(dry_run, backing_off, size, failures):
    answer = dry_run(TRAINING + backing_off, "--gpu", "t4")
    assert (answer["status"], answer["ending"]) == (0, "script ended") and warned(
        answer, f"ran out of memory {failures} times"
    )
    assert set(answer["printed"].splitlines()) >= {f"trained at {size}"}


@pytest.mark.parametrize(
    "handler",
    [
        "KeyError:\n    pass",
        "RuntimeError:\n    print('failed')\n    raise",
        "torch.OutOfMemoryError:\n    sys.exit(3)",
        "Exception as error:\n    print(error)",
    ],
)
def test_a_script_that_would_not_go_on_gets_its_full_need(dry_run, handler):
    answer = dry_run(f"{TRAINING}try:\n    train(64)\nexcept {handler}", "--gpu", "t4")
    assert (answer["status"], answer["fits"], answer["ending"]) == (1, False, "script ended")
    assert answer["peak"] > 64 << 30 and not warned(answer, "ran out")


@pytest.mark.parametrize(
    "script",
    [
        "try:\n    train(64)\nexcept RuntimeError:\n    model(torch.empty(2, 8, device='cuda'))",
        "try:\n    train(64)\nexcept RuntimeError as error:\n    if 'cuDNN' not in str(error):\n        raise",
        "while True:\n    try:\n        train(64)\n    except RuntimeError:\n        continue",
    ],
    ids=["gives up", "raises again", "never backs off"],
)
def test_catching_the_error_is_not_fitting(dry_run, script):
    answer = dry_run(TRAINING + script, "--gpu", "t4")
    assert (answer["status"], answer["fits"]) == (1, False) and answer["peak"] > 15 << 30


def test_an_optimizer_that_ran_out_steps_again(dry_run):
    source = """
        import torch
        weight = torch.nn.Parameter(torch.empty(1 << 29, device="cuda"))
        optimizer, spare = torch.optim.Adam([weight]), torch.empty(1 << 30, device="cuda").double()
        for step in range(9):
            weight.sum().backward()
            try:
                optimizer.step()
            except torch.OutOfMemoryError:
                spare = None
                optimizer.state.clear()
            optimizer.zero_grad()
    """
    answer = dry_run(source, "--gpu", "t4")
    assert (answer["status"], answer["steps"]) == (0, 4) and warned(answer, "ran out of memory once")


def test_inference_falls_back_on_chunks(dry_run):
    source = """
        import torch
        points = torch.empty(70_000, 8, device="cuda")
        try:
            nearest = (points @ points.T).amax(1)
        except RuntimeError:
            nearest = torch.cat([(part @ points.T).amax(1) for part in points.split(7000)])
    """
    answer = dry_run(source, "--gpu", "t4")
    assert answer["status"] == 0 and answer["peak"] < 2 << 30


def test_a_search_finds_the_value_that_needs_no_backing_off(dry_run):
    source = TRAINING + HALVING.replace("64, 32, 16, 8, 4", "int(sys.argv[1]), 1")
    assert dry_run(source, "--gpu", "t4", "--fit", arguments=["{}"])["fit"] == {"{}": 14}
