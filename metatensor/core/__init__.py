"""Layouts, the operator registry and dispatch: everything that the front ends share."""
