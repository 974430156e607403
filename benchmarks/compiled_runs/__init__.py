"""Estimates beside the peaks and step times of runs under `torch.compile` that others published.

`runs.toml` has the figures and their sources. A run is the source's own script, which is read from a checkout and given
to `dry-run`, or a workload that we wrote to keep the same tensors alive.
"""
