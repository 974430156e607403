"""Layers as functions of MetaTensors, with the arguments of `torch.nn.functional`."""
