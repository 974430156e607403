"""The known disagreements with eager, each with its reason."""

import tomllib
from pathlib import Path


def known_misses():
    listed = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())["miss"]
    return {(name, suite): each["reason"] for each in listed for name in each["operators"] for suite in each["suites"]}
