"""Asking Inductor, the compiler behind `torch.compile`, what its code for a region would allocate, run and free.

Inductor runs in a process of its own, with patches that spare it a card, Triton and a C++ compiler. `client.py` and
`messages.py` are the parent's side. The other modules run only in that process, and may spell PyTorch's private
names: one that has moved makes a request fail, and the region is then sized as eager code.
"""
