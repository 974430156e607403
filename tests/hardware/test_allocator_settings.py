"""The allocator's settings. PyTorch's own parser is the oracle for the keys that a build for the CPU knows."""

import subprocess
import sys

import pytest

import metatensor as mt
from metatensor.hardware.allocator_settings import MIB, VARIABLES, settings_of, settings_sentences

TEXTS = [
    *("", "expandable_segments:True,", " max_split_size_mb : 64MB", "pinned_use_background_threads:True"),
    *("expandable_segments:true", "expandable_segments=True", "expandable_segments:True;max_split_size_mb:64"),
    *("max_split_size_mb:19", "max_split_size_mb:x", "max_non_split_rounding_mb:19", "max_split_size_mb"),
    *("garbage_collection_threshold:.6", "garbage_collection_threshold:1", "large_segment_size_mb:10"),
    *("roundup_power2_divisions:3", "roundup_power2_divisions:[64:8,>:0]", "roundup_power2_divisions:[3:2]"),
    "max_split_size_mb:30,large_segment_size_mb:32",
]
ORACLE = """
import os, sys, torch
os.environ.update(PYTORCH_ALLOC_CONF="max_split_size_mb:32", PYTORCH_CUDA_ALLOC_CONF="max_split_size_mb:64")
print(torch._C._accelerator_getAllocatorSettings())
for text in sys.argv[1:]:
    try:
        print(torch._C._accelerator_setAllocatorSettings(text) is None)
    except Exception:
        print(False)
"""


def is_taken(text):
    try:
        settings_of([text])
    except mt.SpecError:
        return False
    return True


def test_texts_and_variables_are_read_as_pytorch_reads_them(monkeypatch):
    read, *taken = subprocess.check_output([sys.executable, "-c", ORACLE, *TEXTS], text=True).split()
    assert dict(zip(TEXTS, taken)) == {text: str(is_taken(text)) for text in TEXTS}
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "max_split_size_mb:32")
    assert settings_of(None).max_split == 32 * MIB
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64")
    assert settings_of(None) == settings_of([read])


@pytest.mark.parametrize(
    ("divisions", "size", "rounded"),
    [("4", 1200, 1280), ("1", 1200, 1200), ("[256:1,512:2,>:8]", 600, 768), ("[256:2,>:8]", 1100, 1152)],
)
def test_sizes_are_rounded_to_divisions_of_a_power_of_two(divisions, size, rounded):
    assert settings_of([f"roundup_power2_divisions:{divisions}"]).rounded(size * MIB) == rounded * MIB


def test_later_settings_reset_splitting_and_keep_expandable_segments():
    assert settings_of(["expandable_segments:True,max_split_size_mb:64", ""]) == settings_of(
        ["expandable_segments:True"]
    )


def test_what_is_not_modelled_is_said(monkeypatch):
    assert "cudaMallocAsync is not modelled" in settings_sentences(["backend:cudaMallocAsync"])[1]
    assert settings_sentences([""]) == []
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    assert "is not modelled" in settings_sentences([""])[0]


@pytest.mark.parametrize("variable", VARIABLES)
def test_an_estimate_follows_the_shell(monkeypatch, variable):
    def growing(x):
        for copies in 2, 3, 4:
            x.repeat(copies)

    memory = mt.estimate_memory(growing, mt.spec("uint8[n]@cuda"))
    plain, largest = memory.at(n=100 * MIB), memory.fit(gpu="t4", vary="n")
    totals = plain.total(), plain.total(expandable_segments=True)
    monkeypatch.setenv(variable, "expandable_segments:True")
    assert memory.at(n=100 * MIB).total() == totals[1] < totals[0]
    monkeypatch.setenv(variable, "per_process_memory_fraction:0.5")
    halved = memory.fit(gpu="t4", vary="n")
    assert halved.largest == pytest.approx(largest.largest / 2, rel=0.03)
    assert any("per_process_memory_fraction:0.5" in sentence for sentence in halved.at.assumptions)


def test_the_command_names_a_setting_that_pytorch_refuses(cli, monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segment:True")
    arguments = "memory", "torch.nn:Linear(4, 4)", "--input", "float32[2, 4]"
    refused = cli(*arguments, "--gpu", "t4")
    assert refused.exit_code == 2 and "there is no key 'expandable_segment'" in refused.output
    assert cli(*arguments).exit_code == 0
