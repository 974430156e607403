"""The known disagreements with eager. Each TOML file maps an operator to a reason for each suite."""

import tomllib
from pathlib import Path


def known_misses():
    reasons = {}
    for path in sorted(Path(__file__).parent.glob("*.toml")):
        for name, by_suite in tomllib.loads(path.read_text()).items():
            reasons.update({(name, suite): reason for suite, reason in by_suite.items()})
    return reasons
