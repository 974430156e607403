"""The compiled forms of two workloads whose eager figures are in `benchmarks/published`."""

from functools import partial

from ..published import gpt, sharded

small_gpt = partial(gpt.training, dtype="bfloat16", builtin_layers=True, fused_attention=True, compiled=True)
sharded_llama = partial(sharded.llama_3_8b, compiled=True)
