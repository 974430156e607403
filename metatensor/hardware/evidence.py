"""Which parts of the GPU model have met figures from real cards. `benchmarks/` has those figures."""

COMPARED = (
    "losses, norms, MLPs and plain attention",
    "training with flash attention, LoRA, QLoRA and FSDP2",
    "tensor-parallel weights",
    "compiled training of language models",
)
# The sources leave something open, or the model was fitted to them.
ROUGHLY_COMPARED = (
    "memory-efficient attention",
    "convolutional networks",
    "generation",
    "serving",
    "offloaded activations",
    "CUDA graphs",
    "the CUDA context",
)
NOT_COMPARED = ("cuDNN's attention", "recurrent workspaces", "grouped experts", "offloaded weights", "NCCL")

# The median errors on the held-out rows of `benchmarks/timings`.
TIME_ERROR_OF_MODELS, TIME_ERROR_OF_LAYERS = 0.070, 0.027
# That on the held-out runs of `benchmarks/compiled_runs`.
TIME_ERROR_OF_COMPILED = 0.09
TIME_ERROR_OF_SERVER_KERNELS = 0.11
