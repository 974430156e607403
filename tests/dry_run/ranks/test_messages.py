"""Sends and receives between two ranks."""

import pytest

from .scripts import script

TWO = "--device", "cpu", "--world-size", "2"
START = "x, other = torch.ones(64), 1 - rank\n"
# By name: the script, and words of the fault.
HANGS = {
    "both receive first": ("dist.recv(x, other); dist.send(x, other)", "rank 0 is in recv of float32[64] from rank 1"),
    "both send first": ("dist.send(x, other); dist.recv(x, other)", "rank 1 is in send of float32[64] to rank 0"),
    "too little room": ("dist.recv(x[:32], 0) if rank else dist.send(x, 1)", "of another size"),
    "nobody sends": ("if rank: dist.recv(x, 0)", "rank 0 has come to the script's end"),
    "a barrier in between": (
        "if rank: dist.recv(x, 0)\ndist.barrier()\nif not rank: dist.send(x, 1)",
        "rank 0 is in barrier",
    ),
    "one more in a long loop": (
        "for _ in range(500):\n    step()\n    if not rank: dist.send(x, 1)\n    else: dist.recv(x, 0)\n"
        "if rank: dist.recv(x, 0)",
        "rank 1 is in recv",
    ),
}
WORKING = {
    "a ring": "work = dist.isend(x, other); dist.recv(x.clone(), other); work.wait()",
    "in turns": "for call in [dist.send, dist.recv][:: 1 - 2 * rank]: call(x, other)",
    "by tags": (
        "works = [dist.isend(x[:tag], 1, tag=tag) for tag in (32, 64)] if not rank else "
        "[dist.irecv(x[:tag].clone(), 0, tag=tag) for tag in (64, 32)]\nfor work in works: work.wait()"
    ),
    "the size first": (
        "size = torch.tensor(0 if rank else 48)\ncall = dist.recv if rank else dist.send\n"
        "call(size, other); call(torch.ones(size), other); assert size == 48"
    ),
    "in a long loop": "for _ in range(500):\n    step()\n    dist.recv(x, 0) if rank else dist.send(x, 1)",
}


@pytest.mark.parametrize("name", HANGS)
def test_a_message_without_its_partner_is_a_fault(dry_run, name):
    body, words = HANGS[name]
    answer = dry_run(script(START + body), *TWO)
    assert (answer["status"], answer.get("type")) == (1, "CollectiveError") and words in answer["error"]


@pytest.mark.parametrize("name", WORKING)
def test_messages_that_match_are_no_fault(dry_run, name):
    answer = dry_run(script(START + WORKING[name]), *TWO)
    assert (answer["status"], answer.get("error"), answer["not_seen"]) == (0, None, [])
