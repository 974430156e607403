"""The stages of a pipeline."""

from benchmarks.dry_run import real_peak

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


def test_the_first_stage_holds_what_it_does_in_a_real_run(dry_run, tmp_path):
    answer = dry_run(SCRIPT, "--device", "cpu", "--world-size", "2", arguments=["0"])
    real = real_peak(["train.py", "0"], tmp_path, world_size=2)
    assert abs(answer["peak"] / real - 1) < 0.05
