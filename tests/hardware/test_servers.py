"""vLLM's rules, against what it logs and what its source says."""

import pytest

from metatensor.hardware import servers
from metatensor.hardware.cards import find_card


@pytest.mark.parametrize(
    ("card", "chunk", "sampled"),
    [("l40s", 2048, 256), ("a100-80gb", 2048, 256), ("h200", 8192, 1024), ("b200", 16384, 1024)],
)
def test_the_defaults_follow_the_card(card, chunk, sampled):
    assert servers.settings_for(find_card(card)) == (chunk, sampled, 1.0)


def test_no_more_are_sampled_by_default_than_a_chunk_has_tokens():
    assert servers.settings_for(find_card("h100"), chunk=512).sampled == 512


@pytest.mark.parametrize(
    ("counts", "unused"), [([32], [0]), ([12, 13], [1, 0]), ([10, 52], [0, 8]), ([16, 48], [0, 0])]
)
def test_layers_are_padded_to_whole_groups(counts, unused):
    assert servers.padding_layers(counts) == unused


@pytest.mark.parametrize(("sampled", "graphs"), [(256, 51 + 35), (1024, 51 + 51), (32, 11 + 7)])
def test_as_many_graphs_are_captured_as_vllm_logs(sampled, graphs):
    card = find_card("h100")
    one_graph = servers.graph_bytes(card, servers.settings_for(card, chunk=1, sampled=1), 1, 0) / 2
    assert servers.graph_bytes(card, servers.settings_for(card, sampled=sampled), 1, 0) == graphs * one_graph
