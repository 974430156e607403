"""Measurements that are too slow for the tests. docs/figures.md has the commands and the results."""
