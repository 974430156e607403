"""Loops over a size, traced by induction: the first round, two rounds with a symbolic index, and the last.

`hooks` routes a model's loops to `rounds`, which runs them and compares their `state`. `assumptions` decides conditions
for every value of an index. `sequences` and `lists` stand for collections whose length is a formula.
"""
