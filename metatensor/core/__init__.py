"""Layouts, operators and the tape: everything that the front ends share."""
