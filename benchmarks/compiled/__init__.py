"""Compiled steps against the real peaks of Inductor's code on the CPU."""
