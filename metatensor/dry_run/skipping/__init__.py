"""Reaching the end of a long script by skipping what repeats.

A loop is watched for a few rounds. Whatever changed by the same amount in each of them, be it a counter, an iterator, a
list or a tensor's length, is then moved on by many rounds at once: up to the next round in which one of the script's
conditions comes out differently, or an iterator ends. `skipper.py` holds this together.
"""
