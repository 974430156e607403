"""Autocast's policies that differ between releases, against the header of the installed one."""

from pathlib import Path

import pytest
import torch

import metatensor as mt
from metatensor.torch import function

HEADER = Path(torch.__file__).parent / "include" / "ATen" / "autocast_mode.h"


@pytest.mark.skipif(not HEADER.exists(), reason="this build has no headers")
def test_rms_norm_gives_float32_only_in_releases_that_list_it():
    def norm(x):
        with torch.autocast("cuda", torch.bfloat16):
            return torch.nn.functional.rms_norm(x, [8])

    result = mt.trace(function(norm), mt.spec("bfloat16[2, 8]@cuda")).outputs
    assert result.dtype == ("float32" if "_(rms_norm)" in HEADER.read_text("utf-8") else "bfloat16")
