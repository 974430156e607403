"""TorchScript, run by an interpreter in Python. PyTorch's own takes only plain sizes, and hides the class of errors."""
