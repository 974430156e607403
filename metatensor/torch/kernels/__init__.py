"""Fused kernels: a loss in chunks, launches of Triton's, and what stands in for packages such as flash-attn."""
