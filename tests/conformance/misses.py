"""The known disagreements with eager, each with its reason."""

import tomllib
from pathlib import Path

import torch


def known_misses():
    listed = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())["miss"]
    listed = [each for each in listed if torch.__version__.startswith(each.get("torch", ""))]
    return {(name, suite): each["reason"] for each in listed for name in each["operators"] for suite in each["suites"]}
