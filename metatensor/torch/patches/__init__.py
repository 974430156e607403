"""Python functions of PyTorch's that are replaced during a trace, mostly to keep sizes free."""
