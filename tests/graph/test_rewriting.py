"""A rewritten graph has the memory and the time of a trace of the program that it stands for."""

from dataclasses import FrozenInstanceError, replace

import pytest
import torch
from torch import nn

import metatensor as mt
from metatensor.analysis.paths.explorer import Path
from metatensor.api.program import Program, graph_of
from metatensor.core.tape import Storage, Value
from metatensor.graph.rewriting import rewritten
from metatensor.torch import fake_mode, train_step


def nothing(x):
    pass


def squares(x):
    x.t() @ x


def copies(x):
    x.repeat(1, 1)


def copies_twice(x):
    x.repeat(1, 1).neg()


class Probe(nn.Module):
    """Does some work beside the model's, on a stream of its own, in the forward pass and in the backward pass."""

    def __init__(self, work):
        super().__init__()
        self.work = work

    def forward(self, x):
        self.probe(x)
        x.register_hook(self.probe)
        return x

    def probe(self, x):
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
            self.work(x.flip(0))
        torch.cuda.empty_cache()


def traced(work, **options):
    with fake_mode():
        model = nn.Sequential(nn.Linear(64, 2048), Probe(work), nn.GELU(), nn.Linear(2048, 8)).cuda()
    return graph_of(mt.trace(train_step(model, **options), mt.spec("f32[n, 64]@cuda")))


def answers(graph):
    program = Program([Path(graph)], None)
    at = mt.estimate_memory(program).at(n=4096)
    return at.peak, at.timeline, at.by_kind, at.allocator(), at.flops, at.seconds, mt.check(program).summary()


def probes(graph, count):
    """Each `flip` of the probe, with the nodes that follow it."""
    return [graph.nodes[step : step + 1 + count] for step, node in enumerate(graph.nodes) if node.operator == "flip"]


def with_work_of(graph, count, model, model_count):
    """`graph`, in which the `count` nodes of each probe give way to copies of those in `model`."""
    replacements = {}
    for (flip, *own), (model_flip, *wanted) in zip(probes(graph, count), probes(model, model_count), strict=True):
        storages = {model_flip.outputs[0].storage: flip.outputs[0].storage}

        def moved(values, storages=storages):
            for value in values:
                storages.setdefault(value.storage, Storage(value.storage.nbytes, None))
            return [Value(value.layout, storages[value.storage]) for value in values]

        new = [replace(node, inputs=moved(node.inputs), outputs=moved(node.outputs)) for node in wanted]
        replacements |= {node: [] for node in own} | {flip: [flip, *new]}
    return rewritten(graph, replacements)


NODES = {nothing: 0, copies: 1, copies_twice: 2, squares: 2}


@pytest.mark.parametrize(
    "options", [{}, {"world_size": 2}, {"world_size": 2, "parallel": "ddp", "accumulation": 4}], ids=str
)
def test_inserted_dropped_and_replaced_nodes(options):
    graphs = {work: traced(work, **options) for work in NODES}
    expected = {work: answers(graph) for work, graph in graphs.items()}
    assert len(set(map(repr, expected.values()))) == len(NODES)
    for old, new in (nothing, copies_twice), (nothing, squares), (squares, nothing), (copies, squares):
        assert answers(with_work_of(graphs[old], NODES[old], graphs[new], NODES[new])) == expected[new]
        assert answers(graphs[old]) == expected[old]


def test_a_rewritten_graph_is_saved_whole(tmp_path):
    graph = with_work_of(traced(nothing, world_size=2), 0, traced(squares, world_size=2), 2)
    Program([Path(graph)], None).save(tmp_path / "step.mtp")
    # A file does not keep the allocator's calls.
    graph = replace(graph, memory=replace(graph.memory, allocator_calls=[]))
    assert answers(graph_of(mt.load(tmp_path / "step.mtp"))) == answers(graph)


def test_a_later_use_keeps_a_storage_alive():
    def drops_early(x):
        return x.exp().sum() + x.sum()

    def keeps(x):
        y = x.exp()
        first = y.sum()
        second = y.sum()
        del y
        return first + second

    graph = graph_of(mt.trace(drops_early, mt.spec("f32[n]")))
    exp, _, second_sum, _ = graph.nodes
    graph = rewritten(graph, {second_sum: [replace(second_sum, inputs=exp.outputs)]})
    timeline = mt.estimate_memory(Program([Path(graph)], None)).at(n=100).timeline
    assert timeline == mt.estimate_memory(keeps, mt.spec("f32[n]")).at(n=100).timeline


def test_a_node_whose_result_is_needed_cannot_be_dropped():
    graph = graph_of(mt.trace(lambda x: x.exp().sum(), mt.spec("f32[n]")))
    with pytest.raises(ValueError, match="no earlier node makes an operand of sum"):
        rewritten(graph, {graph.nodes[0]: []})
    with pytest.raises(FrozenInstanceError):
        graph.nodes = []
