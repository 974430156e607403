"""Code under `torch.compile`, with the memory and the kernels that Inductor would give it.

Dynamo never meets our tensors. The code runs eagerly, and is cut into regions where Dynamo would break its graph
(`boundaries.py`). At the end of a region (`capture.py`), its backward pass is worked out (`derivatives.py`), and both
go to Inductor (`regions.py`). Its schedule then takes their place on the tape and in autograd's graph (`playback.py`).
"""
