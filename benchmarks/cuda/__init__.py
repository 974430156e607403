"""Checking the model of a card against a real one: `record.py` runs there, and `__main__.py` compares."""
