"""Code under `torch.compile`, with the memory and the kernels that Inductor would give it.

Dynamo never meets our tensors (`dynamo.py`). The code runs eagerly, and is cut into regions where Dynamo would break
its graph (`boundaries.py`). Each is watched (`capture.py`), and at its end replaced (`replacement.py`): its backward
pass is worked out (`derivatives.py`), both passes go to Inductor (`regions.py`), and the schedule is played on the tape
(`playback.py`).
"""
