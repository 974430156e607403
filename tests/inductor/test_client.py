"""Asking for schedules: the cache, and what happens when Inductor or its process fails."""

import sys

import pytest

from metatensor import torch_private
from metatensor.inductor import client
from metatensor.inductor.messages import FUSED, TENSOR, Operation, Region, Tensor
from metatensor.runtime import children
from metatensor.runtime.progress import reporting_to

pytestmark = pytest.mark.skipif(not torch_private.CAN_SCHEDULE, reason="this release is sized as eager")


def scaled(factor, name="mul.Tensor"):
    call = Operation(name, [{TENSOR: 1}, factor], {}, [2], None)
    return Region([(1, Tensor([64], [1], 0, "float32"))], [], [call], [2], [None], [], [], None, {})


@pytest.fixture(autouse=True)
def empty_caches(monkeypatch, tmp_path):
    monkeypatch.setenv("METATENSOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(client, "_answers", {})


def test_a_schedule_is_made_once_whatever_its_learning_rate_and_is_kept_on_disk():
    heard = []
    with reporting_to(heard.append):
        first = client.schedule_of(scaled(0.003))
        client._answers.clear()
        assert client.schedule_of(scaled(1e-5)) == first
    assert heard == ["Inductor schedules a region of 1 operators"]
    assert [event.kind for event in first.forward].count(FUSED) == 1 and first.buffer_bytes == [256, 256]


def test_a_failure_of_inductors_is_a_reason_and_the_next_request_works():
    with pytest.raises(client.NoScheduleError, match="Inductor failed on a region"):
        client.schedule_of(scaled(2, "mm"))
    assert client.schedule_of(scaled(2)).outputs


def test_a_process_that_dies_is_a_reason_and_is_not_remembered(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(client, "_worker", None)
        patched.setattr(children, "python_command", lambda program: [sys.executable, "-c", ""])
        with pytest.raises(client.NoScheduleError, match="crashed"):
            client.schedule_of(scaled(2))
    assert client.schedule_of(scaled(2)).outputs
