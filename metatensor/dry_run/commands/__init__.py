"""From the line that the user would type to the program that trains.

`parsing.py` reads the line, and `starting.py` runs its program in the script's process. A launcher such as torchrun
runs there too, as far as the point where it would start its ranks. Then `handover.py` has the dry run begin again with
the command, the variables and the number of ranks that the launcher has worked out.
"""
