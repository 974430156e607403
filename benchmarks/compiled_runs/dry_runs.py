"""Dry runs of the scripts in modded-nanogpt's logs and of nanochat's model, on made-up tokens."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from .runs import FOLDER, Estimate

# The scripts' format for tokens: a header of 256 numbers, which begins with these two and the count.
_MAGIC, _VERSION, _HEADER = 20240520, 1, 256
# Enough for one validation. FineWeb's documents have about 700 tokens on average.
_TOKENS, _DOCUMENT, _END_OF_TEXT = 12_000_000, 700, 50256
# The longest run reads 4 billion tokens. These files are all links to one.
_TRAINING_FILES = 400
_MOST_SECONDS = 1500


def script_of(log):
    """A log begins with its script, which ends at a line of equals signs."""
    return re.split(r"(?m)^={100}$", log.lstrip("=\n"))[0]


def write_tokens(folder):
    generator = np.random.default_rng(0)
    tokens = generator.integers(_END_OF_TEXT, size=_TOKENS, dtype=np.uint16)
    tokens[generator.integers(_TOKENS, size=_TOKENS // _DOCUMENT)] = _END_OF_TEXT
    header = np.zeros(_HEADER, np.int32)
    header[:3] = _MAGIC, _VERSION, _TOKENS
    folder.mkdir(parents=True)
    validation = folder / "fineweb_val_000000.bin"
    validation.write_bytes(header.tobytes() + tokens.tobytes())
    for number in range(1, _TRAINING_FILES + 1):
        (folder / f"fineweb_train_{number:06}.bin").symlink_to(validation)


def record(run, records):
    """`records` is modded-nanogpt's folder of that name."""
    log = records / Path(run.file).relative_to("records")
    with tempfile.TemporaryDirectory() as folder:
        write_tokens(Path(folder, "data", "fineweb10B"))
        Path(folder, "logs").mkdir()
        Path(folder, "train_gpt.py").write_text(script_of(log.read_text("utf-8")), "utf-8")
        return _first_rank(run, folder, "train_gpt.py")


def nanochat(run, checkout):
    return _first_rank(run, FOLDER, "nanochat_steps.py", str(checkout.resolve()))


def _first_rank(run, folder, *script):
    """Run the first of eight ranks, whose figures the sources give."""
    options = ["--json", "--gpu", run.card_name, "--limit", f"seconds={_MOST_SECONDS}"]
    command = ["RANK=0", "LOCAL_RANK=0", "WORLD_SIZE=8", "METATENSOR_INSTALLED=kernels", "python", *script]
    ended = subprocess.run(
        [sys.executable, "-m", "metatensor", "dry-run", *options, *command], cwd=folder, capture_output=True, text=True
    )
    if not ended.stdout:
        return Estimate(remark=ended.stderr.strip()[-200:])
    answer = json.loads(ended.stdout)
    if answer.get("error") or answer["ending"] == "limit":
        return Estimate(remark=str(answer.get("error") or "cut off"))
    return Estimate(answer["cuda"]["allocated"], answer["seconds"], answer.get("left_eager") or "")


# By the option that names the folder which each needs.
DRY_RUNS = {"records": record, "nanochat": nanochat}
