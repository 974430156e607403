"""Schedules in the place of compiled code, against the recorded peaks of Inductor's real code."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import metatensor as mt
from benchmarks.compiled.steps import STEPS
from metatensor import torch_private
from metatensor.api.breakdown import measured_where_in_doubt
from metatensor.runtime.progress import reporting_to
from metatensor.torch import fake_mode, function, train_step

pytestmark = pytest.mark.skipif(not torch_private.CAN_SCHEDULE, reason="this release is sized as eager")
RECORDS = json.loads((Path(__file__).parents[3] / "benchmarks" / "compiled" / "peaks.json").read_text())
ROWS, MIB = mt.spec("float32[1024, 256]@cuda"), 1 << 20


@pytest.mark.parametrize("name", ["gpt-dropout-autocast", "convnet-inference"])
def test_the_peak_is_that_of_inductors_real_code(name):
    step, record = STEPS[name], RECORDS[name]
    if not record["torch"].startswith("{}.{}.".format(*torch_private.RELEASE)):
        pytest.skip("the record is of another release")
    at = mt.estimate_memory(step.run, *step.prepared()).at()
    assert at.is_compiled and at.left_eager is None
    assert at.peak == pytest.approx(record["peak"], rel=0.01)


def chain(x):
    return (x.sin() * 2 + 1).tanh()


def test_a_fused_kernel_holds_and_moves_only_its_operand_and_its_result():
    large = mt.spec("float32[8192, 8192]@cuda")
    compiled, once = (mt.estimate_memory(function(code), large).at() for code in (torch.compile(chain), torch.sin))
    assert compiled.peak == once.peak == 512 * MIB
    assert compiled.seconds == pytest.approx(once.seconds, rel=0.02)


def test_a_fused_kernel_on_the_cpu_puts_the_peak_in_no_doubt():
    at = mt.estimate_memory(function(torch.compile(chain)), mt.spec("float32[64, 64]")).at()
    assert at.is_compiled and not measured_where_in_doubt(at, MIB, lambda done, total: None).warnings


def test_a_cuda_graph_copies_its_input_to_a_pool_that_eager_code_cannot_use():
    def reserved(mode):
        compiled = torch.compile(chain, mode=mode)

        def step(x):
            compiled(x)
            return x + 1

        return mt.estimate_memory(function(step), mt.spec("float32[8192, 8192]@cuda")).at().allocator().reserved

    assert (reserved(None), reserved("reduce-overhead")) == (512 * MIB, 1024 * MIB)


def test_products_keep_their_flops_and_gradients_reach_the_optimizer():
    with fake_mode():
        model = nn.Sequential(nn.Linear(256, 256), nn.GELU()).cuda()
    eager, compiled = (mt.estimate_memory(train_step(model, compile=flag), ROWS).at() for flag in (False, True))
    assert compiled.is_compiled and not eager.is_compiled
    assert compiled.flops == eager.flops == 2 * 2 * 1024 * 256 * 256
    assert compiled.by_kind["optimizer state"] == eager.by_kind["optimizer state"] > 0


def test_a_custom_operator_stays_one_call_with_its_own_result():
    with torch.library._scoped_library("compiled_test", "DEF") as library:
        library.define("wide(Tensor x) -> Tensor")
        torch.library.register_fake("compiled_test::wide", lambda x: x.new_empty(8, *x.shape), lib=library)
        step = torch.compile(lambda x: torch.ops.compiled_test.wide(x.sin().cos()).amax(0))
        at = mt.estimate_memory(function(step), ROWS).at()
    assert at.left_eager is None and at.peak == 10 * MIB


def test_a_float8_product_is_scheduled():
    def code(x):
        narrow, scale = (2 * x).to(torch.float8_e4m3fn), x.new_ones((), dtype=torch.float32)
        return torch._scaled_mm(narrow, narrow.T, scale, scale, out_dtype=torch.bfloat16)

    with mt.gpu("h100"):
        at = mt.estimate_memory(function(torch.compile(code)), mt.spec("bfloat16[256, 1024]@cuda")).at()
    assert at.left_eager is None and at.flops == 2 * 256 * 256 * 1024


def test_flex_attention_follows_autocast():
    def code(x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return flex_attention(x, x, x)

    assert code(torch.ones(1, 1, 128, 16)).dtype == torch.bfloat16
    compiled = function(torch.compile(code))
    wide, narrow = (mt.spec(f"{dtype}[1, 1, 8192, 64]@cuda") for dtype in ("float32", "bfloat16"))
    # The casts take little beside the scores, which would take ten times as long in float32.
    assert mt.estimate_memory(compiled, wide).at().seconds < 1.5 * mt.estimate_memory(compiled, narrow).at().seconds


def test_flex_attention_skips_the_blocks_that_its_mask_leaves_out():
    def step(x):
        mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 1024, 1024, device="cuda")
        return torch.compile(flex_attention)(x, x, x, block_mask=mask)

    at = mt.estimate_memory(function(step), mt.spec("bfloat16[1, 4, 1024, 64]@cuda")).at()
    # Of 8 by 8 blocks, 36 lie on the diagonal or below it.
    assert at.flops == 4 * 36 * 2 * 2 * 128 * 128 * 64


def test_another_slice_or_another_count_is_no_new_schedule():
    compiled, heard = torch.compile(lambda x, count: x.expm1() / count), []
    with reporting_to(heard.append):
        mt.estimate_memory(function(lambda x: [compiled(x[row], 100 + row) for row in range(3)]), ROWS).at()
    assert len(heard) == 1
