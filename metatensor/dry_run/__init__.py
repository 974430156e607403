"""Dry runs: a user's own script, run in a process of its own with fake weights and a modelled card.

`process/` starts it under `guards/`, `isolation.py` gives it its `filesystem/` and `network/`, and `run.py` holds one
run together.
"""
