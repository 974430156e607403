"""Ranks that agree, and ranks that would wait for each other."""

import pytest

from .scripts import HANGS, START, UNCERTAIN, WORKING, script

TWO = "--world-size", "2"


@pytest.mark.parametrize("name", HANGS)
def test_a_hang_is_a_fault_that_shows_both_ranks(dry_run, name):
    body, words = HANGS[name]
    answer = dry_run(script(body), *TWO)
    assert (answer["status"], answer["type"]) == (1, "CollectiveError")
    assert all(part in answer["error"] for part in (words, "\n  rank 0 ", "\n  rank 1 ")), answer["error"]


@pytest.mark.parametrize("name", WORKING)
def test_ranks_with_their_own_duties_agree(dry_run, name):
    answer = dry_run(script(WORKING[name]), "--world-size", "4")
    assert (answer["status"], answer.get("error"), answer["not_seen"]) == (0, None, [])
    assert answer["ranks_run"] == [0, 1, 3]


@pytest.mark.parametrize("system", ["Landlock"])
def test_files_are_handed_over_without_overlays(dry_run):
    answer = dry_run(script(WORKING["files from rank 0"]), *TWO)
    assert (answer["status"], answer["not_seen"], answer["ranks_run"]) == (0, [], [0, 1])


@pytest.mark.parametrize("name", UNCERTAIN)
def test_what_cannot_be_compared_is_not_seen(dry_run, name):
    result = dry_run(script(UNCERTAIN[name]), *TWO, as_json=False)
    assert result.exit_code == 0, result.output
    assert "not seen: whether ranks 0 and 1 make the same collectives" in result.stdout.splitlines()[0]


def test_an_error_names_its_rank(dry_run):
    result = dry_run(script("step()\nif rank == 2:\n    history.append(1)"), "--world-size", "3", as_json=False)
    assert result.exit_code == 1
    assert result.stderr.startswith("rank 2: NameError")


def test_the_fullest_rank_decides(dry_run):
    source = script("step(int(sys.argv[1]) * (4096 if rank else 2))")
    answer = dry_run(source, *TWO, "--budget", "2MiB", "--fit", arguments=["{}"])
    alone = dry_run(
        source.replace("if rank else 2", ""), "--world-size", "1", "--budget", "2MiB", "--fit", arguments=["{}"]
    )
    assert (answer["rank"], answer["device"], answer["fit"]) == (1, "cuda:1", alone["fit"])


def test_spawned_ranks_are_compared(dry_run):
    source = """
        import sys, torch, torch.distributed as dist

        def work(rank, results):
            dist.init_process_group("nccl", "tcp://127.0.0.1:29500", rank=rank, world_size=2)
            dist.all_reduce(torch.ones(2, device=rank))
            if rank == 0:
                results.put(1)
            if rank == 0 or sys.argv[1] == "all":
                dist.barrier()

        results = torch.multiprocessing.SimpleQueue()
        torch.multiprocessing.spawn(work, (results,), nprocs=2)
        results.get()
    """
    assert [dry_run(source, arguments=[who])["status"] for who in ("all", "first")] == [0, 1]


def test_nccl_refuses_two_ranks_on_one_card(dry_run):
    answer = dry_run(START.replace('int(os.environ["LOCAL_RANK"])', "0"), *TWO)
    assert answer["status"] == 1
    assert "both use cuda:0" in answer["error"]


@pytest.mark.parametrize(("group", "status"), [("None", 1), ("dist.new_group(backend='gloo')", 0)])
def test_nccl_refuses_a_tensor_on_the_cpu(dry_run, group, status):
    answer = dry_run(script(f"dist.all_reduce(torch.ones(2), group={group})"), *TWO)
    assert (answer["status"], "only back end is NCCL" in answer.get("error", "")) == (status, bool(status))


def test_a_bare_cuda_is_the_ranks_own_card(dry_run):
    source = """
        import numpy
        host = torch.ones(2)
        made = [
            host.cuda(), host.to("cuda"), host.to(device=torch.device("cuda")), host.type("torch.cuda.FloatTensor"),
            torch.tensor([1], device="cuda"), torch.as_tensor(host, device="cuda"), torch.cuda.FloatTensor(2),
            torch.tensor(numpy.ones(2), device="cuda"), host.new_tensor([1], device="cuda"),
            nn.Linear(2, 2).cuda().bias,
            torch.ones_like(host, device="cuda"), torch.arange(2, device="cuda"), step().new_tensor([1]),
        ]
        torch.save(host, f"{rank}.pt")
        made.append(torch.load(f"{rank}.pt", map_location="cuda"))
        with torch.device("cuda"):
            made += torch.tensor([1]), torch.ones(2)
        with torch.cuda.device(0):
            assert torch.ones(2, device="cuda").device.index == 0
        assert {tensor.device.index for tensor in made} == {rank}, [tensor.device.index for tensor in made]
    """
    answer = dry_run(script(source), *TWO)
    assert (answer.get("error"), answer["not_seen"]) == (None, [])


def test_a_file_of_a_later_rank_is_no_fault(dry_run):
    source = (
        "open(f'part{rank}', 'w').close()\ndist.barrier()\nparts = [open(f'part{index}') for index in range(ranks)]"
    )
    answer = dry_run(script(source), *TWO)
    assert (answer["status"], "another rank may write" in answer["error"]) == (3, True)


def test_a_mesh_picks_each_ranks_card(dry_run):
    source = """
        import torch
        mesh = torch.distributed.device_mesh.init_device_mesh("cuda", (2,))
        torch.distributed.all_reduce(torch.ones(2, device="cuda"), group=mesh.get_group())
    """
    answer = dry_run(source, *TWO)
    assert (answer.get("error"), answer["ranks_run"]) == (None, [0, 1])
