"""FSDP1 on a card. `test_libraries.py` compares its peak with that of real ranks."""

import pytest

from .scripts import script

SOURCE = """
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
    model = FullyShardedDataParallel(model.module, {options})
    optimizer = torch.optim.AdamW(model.parameters())
    step(), step()
    if {saves}:
        weights, state = model.state_dict(), FullyShardedDataParallel.optim_state_dict(model, optimizer)
    if rank == 0:
        assert weights["0.weight"].shape == state["state"]["1.bias"]["exp_avg"].shape * 2
    dist.barrier()
"""


@pytest.mark.parametrize("options", ["use_orig_params=True", "mixed_precision=MixedPrecision(*[torch.bfloat16] * 3)"])
def test_it_trains_and_gathers_a_checkpoint(dry_run, options):
    answer = dry_run(script(SOURCE.format(options=options, saves="True")), "--world-size", "2")
    assert (answer["status"], answer.get("error"), answer["not_seen"]) == (0, None, [])


def test_gathering_on_rank_0_alone_hangs(dry_run):
    answer = dry_run(script(SOURCE.format(options="", saves="rank == 0")), "--world-size", "2")
    assert answer["status"] == 1
    assert "rank 0 is in all_gather" in answer["error"]
