"""`bind`, and what `run` keeps of a checkpoint from one call to the next."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import metatensor as mt
from metatensor.executors import bound_weights, planning, weights
from metatensor.executors.file_state import FileState

X = torch.randn(2, 3, 6, 6, generator=torch.Generator().manual_seed(0))
SPEC = "f32[n, 3, h, w]"


def net(seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 1))
        model[1].running_var.uniform_(0.5, 2)
    return model.eval().requires_grad_(False)


def agrees(got, expected):
    np.testing.assert_allclose(np.asarray(got), expected, rtol=1e-4, atol=1e-5)


def settle(path):
    """Wait until a file's last change is old enough that a run keeps what it reads."""
    if not FileState(path).shows_writes:
        pytest.skip("this file system does not show every write")
    while not FileState(path).is_current(path):
        time.sleep(0.02)


def calls_of(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or original(*args))
    return calls


@pytest.fixture
def program(tmp_path):
    mt.trace(net(), mt.spec(SPEC)).save(tmp_path / "net.mtp")
    return mt.load(tmp_path / "net.mtp")


@pytest.fixture
def file(tmp_path):
    (tmp_path / "checkpoint").mkdir()
    save_file(net(1).state_dict(), tmp_path / "checkpoint" / "model.safetensors")
    return tmp_path / "checkpoint" / "model.safetensors"


@pytest.mark.parametrize("executor", ["numpy", "torch"])
@pytest.mark.parametrize("checking", [False, True])
def test_a_bound_program_gives_eagers_values_at_any_size(program, file, executor, checking):
    run = program.bind(file, executor=executor)
    for x in X, X[:1, :, :5], X:
        agrees(run(x, checking=checking), net(1)(x))
    agrees(run(input=X), net(1)(X))


def test_bind_keeps_the_weights_that_it_was_given(program, file):
    model = net(1)
    runs = [program.bind(file), program.bind(model.state_dict()), mt.trace(model, mt.spec(SPEC)).bind()]
    model.load_state_dict(net(2).state_dict())
    file.write_bytes(b"")
    for run in runs:
        agrees(run(X), net(1)(X))


def test_bind_refuses_wrong_weights_at_once(program, file):
    with pytest.raises(mt.RunError, match=r"no data for 0\.weight"):
        program.bind()
    with pytest.raises(mt.RunError, match=r"3\.bias must be float32\[2\]"):
        program.bind(net().state_dict() | {"3.bias": torch.ones(5)})
    with pytest.raises(mt.RunError, match="bind again"):
        program.bind(file)(X, weights=file)


def test_weights_are_read_and_planned_once_for_all_sizes(program, file, monkeypatch):
    settle(file)
    reads, plans = calls_of(monkeypatch, weights, "read_weights"), calls_of(monkeypatch, bound_weights, "make_plan")
    for size in 4, 5, 6:
        agrees(program.run(X[..., :size], weights=file), net(1)(X[..., :size]))
    assert len(reads) == len(plans) == 1


def test_a_module_is_planned_once_for_all_sizes(monkeypatch):
    program, plans = mt.trace(net(), mt.spec(SPEC)), calls_of(monkeypatch, planning, "make_plan")
    for size in 4, 5, 6:
        agrees(program.run(X[..., :size]), net()(X[..., :size]))
    assert len(plans) == 1


def overwritten(file, other):
    status = file.stat()
    with open(file, "r+b") as opened:
        opened.write(other.read_bytes())
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def linked(file, other):
    file.unlink()
    file.symlink_to(other)


@pytest.mark.parametrize("change", [overwritten, linked, lambda file, other: os.replace(other, file)])
@pytest.mark.parametrize("given", ["file", "folder", "index"])
def test_a_run_sees_that_its_checkpoint_changed(program, file, tmp_path, change, given):
    save_file(net(2).state_dict(), tmp_path / "other.safetensors")
    index = file.with_name("index.json")
    index.write_text('{"weight_map": {"0.weight": "model.safetensors"}}')
    source = {"file": file, "folder": file.parent, "index": index}[given]
    settle(source)
    agrees(program.run(X, weights=source), net(1)(X))
    change(file, tmp_path / "other.safetensors")
    agrees(program.run(X, weights=source), net(2)(X))


def test_a_run_sees_writes_through_a_mapping_that_was_open_before(program, file, tmp_path):
    save_file(net(2).state_dict(), tmp_path / "other.safetensors")
    mapped = np.memmap(file, np.uint8, "r+")
    mapped[:] = np.array(mapped)
    settle(file)
    agrees(program.run(X, weights=file), net(1)(X))
    mapped[:] = np.fromfile(tmp_path / "other.safetensors", np.uint8)
    agrees(program.run(X, weights=file), net(2)(X))


def test_a_run_sees_a_mappings_changes(program):
    model = net(1)
    arrays = model.state_dict()
    for change in lambda: None, lambda: model[0].weight.mul_(2), lambda: arrays.update({"3.bias": model[3].bias + 1}):
        change()
        expected = net()
        expected.load_state_dict(arrays)
        agrees(program.run(X, weights=arrays), expected(X))


class Derived(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.scale = nn.Parameter(torch.arange(3.0), requires_grad=False), torch.ones(3)
        self.register_buffer("calls", torch.zeros(3))

    def forward(self, x):
        changed = self.weight * 2
        changed += x
        self.calls += 1
        return x * (self.weight.exp() * self.scale), changed, self.weight + 1, self.weight[1:], self.calls


def test_no_call_changes_what_another_returned_or_starts_from():
    run = mt.trace(Derived(), mt.spec("f32[3]")).bind()
    first = run(torch.ones(3))
    for spoiled in run(torch.zeros(3)):
        spoiled[...] = 9
    for results in first, run(torch.ones(3)):
        for got, expected in zip(results, Derived()(torch.ones(3))):
            agrees(got, expected)


def test_a_live_modules_constants_are_not_folded(tmp_path):
    model, file = Derived(), tmp_path / "model.safetensors"
    save_file(model.state_dict(), file)
    settle(file)
    program = mt.trace(model, mt.spec("f32[3]"))
    for _ in range(2):
        model.scale *= 2
        agrees(program.run(torch.ones(3), weights=file)[0], model.weight.exp() * model.scale)


def test_weights_of_one_name_stay_apart():
    class Grid(nn.Module):
        def __init__(self):
            super().__init__()
            self.cells = {(0, column): nn.Linear(2, 2).requires_grad_(False) for column in range(2)}

        def forward(self, x):
            return self.cells[0, 0](self.cells[0, 1](x))

    model = Grid()
    agrees(mt.trace(model, mt.spec("f32[2]")).bind()(torch.ones(2)), model(torch.ones(2)))


def test_threads_share_a_bound_program(program, file):
    run, model = program.bind(file), net(1)
    inputs = [X[:, :, : 3 + number % 4] * number for number in range(48)]
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(run, inputs), *pool.map(lambda x: program.run(x, weights=file), inputs)]
    for got, x in zip(results, inputs * 2):
        agrees(got, model(x))


def test_a_bound_function_is_traced_again_for_another_path():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x) if len(x) > 2 else x @ self.weight.exp()

    model = Branching(2, 2).requires_grad_(False)
    run = mt.trace(model, mt.spec("f32[n, 2]")).bind()
    for rows in 1, 5:
        agrees(run(torch.ones(rows, 2)), model(torch.ones(rows, 2)))
