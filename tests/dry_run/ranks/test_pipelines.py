"""The stages of a pipeline."""

import pytest

SCRIPT = """
    import sys, torch, torch.distributed as dist
    from torch import nn
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    width = 2048 if rank == int(sys.argv[1]) else 256
    part = nn.Sequential(nn.Linear(64 * (rank + 1), width), nn.GELU(), nn.Linear(width, 64 * (rank + 2)))
    stage = PipelineStage(part, rank, ranks, torch.device("cpu"))
    schedule, optimizer = ScheduleGPipe(stage, 4, loss_fn=nn.functional.mse_loss), torch.optim.AdamW(part.parameters())
    for _ in range(2):
        inputs = [torch.randn(1024, 64)] if rank == 0 else []
        schedule.step(*inputs, target=torch.randn(1024, 64 * (ranks + 1)) if rank == ranks - 1 else None)
        optimizer.step()
        optimizer.zero_grad()
"""


def test_a_stage_in_the_middle_can_be_the_fullest(dry_run):
    answer = dry_run(SCRIPT, "--device", "cpu", "--world-size", "4", arguments=["2"])
    assert (answer["status"], answer["ranks_run"], answer["rank"], answer["not_seen"]) == (0, [0, 1, 2, 3], 2, [])


def test_the_first_stage_holds_what_it_does_in_a_real_run(dry_run, real_peak):
    answer = dry_run(SCRIPT, "--device", "cpu", "--world-size", "2", arguments=["0"])
    real = real_peak("0", world_size=2)
    assert abs(answer["peak"] / real - 1) < 0.05


INTERLEAVED = """
    import sys, torch, torch.distributed as dist
    from torch import nn
    from torch.distributed import pipelining

    dist.init_process_group("gloo")
    rank, widths = dist.get_rank(), list(map(int, sys.argv[2:]))
    numbers = [rank, 3 - rank] if "V" in sys.argv[1] else [rank, rank + 2]
    parts = [nn.Sequential(nn.Linear(widths[at], 1024), nn.GELU(), nn.Linear(1024, widths[at + 1])) for at in numbers]
    stages = [pipelining.PipelineStage(part, at, 4, torch.device("cpu")) for part, at in zip(parts, numbers)]
    schedule = getattr(pipelining, sys.argv[1])(stages, 4, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.AdamW(nn.ModuleList(parts).parameters())
    for _ in range(2):
        inputs = [torch.randn(1024, widths[0])] if rank == 0 else []
        schedule.step(*inputs, target=torch.randn(1024, widths[4]) if 3 in numbers else None)
        optimizer.step()
        optimizer.zero_grad()
"""
ON_TWO = "--device", "cpu", "--world-size", "2"


@pytest.mark.parametrize("schedule", ["ScheduleInterleaved1F1B", "ScheduleZBVZeroBubble"])
def test_several_stages_on_each_rank_run_once_if_all_hand_on_the_same(dry_run, schedule):
    answer = dry_run(INTERLEAVED, *ON_TWO, arguments=[schedule, *["16", "64", "64", "64", "8"]])
    assert (answer["status"], answer["ranks_run"], answer["not_seen"]) == (0, [0, 1], [])
    assert "again" not in answer["printed"]


def test_stages_of_different_widths_hold_what_they_do_in_a_real_run(dry_run, real_peak):
    arguments = ["ScheduleInterleaved1F1B", "512", "32", "640", "48", "8"]
    answer = dry_run(INTERLEAVED, *ON_TWO, arguments=arguments)
    assert (answer["status"], answer["rank"], answer["not_seen"]) == (0, 0, [])
    assert abs(answer["peak"] / real_peak(*arguments, world_size=2) - 1) < 0.05


def test_a_stage_that_does_not_take_what_a_later_rank_sends_is_a_fault(dry_run):
    source = INTERLEAVED.replace("nn.Linear(widths[at], 1024)", "nn.Linear(widths[at] + (at == 2), 1024)")
    answer = dry_run(source, *ON_TWO, arguments=["ScheduleInterleaved1F1B", "64", "64", "64", "64", "64"])
    assert (answer["status"], answer["rank"]) == (1, 0) and "65" in answer["error"]
