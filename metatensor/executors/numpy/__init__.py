"""The default executor. Its kernels lie in one module for each operator family, as the rules do."""
