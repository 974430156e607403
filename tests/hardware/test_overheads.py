"""What a GPU holds beside tensors, and whether the whole fits on the card."""

import pytest
import torch

import metatensor as mt
from metatensor.hardware.allocator_settings import MIB
from metatensor.hardware.cards import find_card
from metatensor.hardware.overheads import context_bytes
from metatensor.report.data import memory_data
from metatensor.torch import function


def on(card, step, spec="float32[n, 128]@cuda", **sizes):
    with mt.gpu(card):
        return mt.estimate_memory(function(step), mt.spec(spec)).at(**sizes)


def multiply(x):
    return x @ x


def multiply_and_differentiate(x):
    multiply(x.detach().requires_grad_()).sum().backward()


# `torch.cuda.memory_allocated()` rises by 8,519,680 bytes at a first product before Hopper.
@pytest.mark.parametrize(("card", "workspace"), [("t4", 8_519_680), ("4090", 8_519_680), ("h100", 32 * MIB)])
def test_each_thread_that_multiplies_has_a_workspace_inside_allocated(card, workspace):
    for step, threads in (torch.relu, 0), (multiply, 1), (multiply_and_differentiate, 2):
        at = on(card, step, n=128)
        cublas, context = at.overheads
        assert cublas.nbytes == threads * workspace
        assert at.allocator().allocated == pytest.approx(at.peak + threads * workspace, abs=2048)
        assert at.total() == at.allocator().reserved + context.nbytes


def test_a_product_on_the_cpu_takes_no_workspace():
    assert on("h100", lambda x: multiply(x.cpu()), n=128).overheads[0].nbytes == 0


@pytest.mark.parametrize(("card", "reported"), [("t4", 140), ("4090", 450), ("a100-80gb", 513), ("h100", 754)])
def test_the_context_is_near_the_reports_that_it_was_fitted_to(card, reported):
    assert context_bytes(find_card(card)) == pytest.approx(reported * MIB, rel=0.06)


@pytest.mark.parametrize(("largest", "fits"), [(14.5, True), (14.7, False)])
def test_what_fits_once_the_cache_is_freed_fits(largest, fits):
    def grow(x):
        for gib in 6, 10, largest:
            x.new_empty(int(gib * 2**30))

    at = on("t4", grow, "uint8[1]@cuda")
    assert at.fits_on_card() is fits
    assert (at.total() <= find_card("t4").usable_bytes) is fits


@pytest.mark.parametrize(("has_own_stream", "segments"), [(False, 1), (True, 2)])
def test_a_cached_block_serves_only_its_own_stream(has_own_stream, segments, tmp_path):
    def twice(x):
        with torch.cuda.stream(torch.cuda.Stream() if has_own_stream else None):
            x.new_empty(16 * MIB)
        x.new_empty(16 * MIB)
        return x

    program = mt.trace(function(twice), mt.spec("float32[1]@cuda"))
    program.save(tmp_path / "saved.mt")
    for each in program, mt.load(tmp_path / "saved.mt"):
        assert mt.estimate_memory(each).at().allocator() == (64 * MIB + 512, (64 * segments + 2) * MIB)


def test_the_output_says_what_was_compared_with_cards_and_what_was_not():
    memory = mt.estimate_memory(function(multiply), mt.spec("float32[128, 128]@cuda"))
    cuda, text = memory_data(memory, memory.at())["cuda"], " ".join(str(memory.at()).split())
    assert cuda["compared_with_a_card"] is False and "NCCL" in cuda["model_compared_with_cards"]["not_at_all"]
    assert all(part in text for parts in cuda["model_compared_with_cards"].values() for part in parts)


def test_cublas_follows_its_own_variables(monkeypatch):
    memory = mt.estimate_memory(lambda x: x @ x, mt.spec("float32[4096, 4096]@cuda"))
    usual = memory.at().allocator().allocated - memory.at().overheads[0].nbytes
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    assert memory.at().allocator().allocated - usual == memory.at().overheads[0].nbytes == 32 * MIB
    convolve = function(lambda x: torch.conv2d(x, x[:, :, :3, :3]))
    memory = mt.estimate_memory(convolve, mt.spec("float32[256, 256, 64, 64]@cuda"))
    fast = memory.at().seconds
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert memory.at().seconds > 2 * fast
