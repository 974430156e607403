"""Which parts of the GPU model have met figures from real cards. `benchmarks/published` has those figures."""

COMPARED = (
    "losses, norms, MLPs and plain attention",
    "training with flash attention, LoRA, QLoRA and FSDP2",
    "tensor-parallel weights",
)
# The sources leave something open, or the model was fitted to them.
ROUGHLY_COMPARED = ("memory-efficient attention", "convolutional networks", "generation", "serving", "the CUDA context")
NOT_COMPARED = ("cuDNN's attention", "recurrent workspaces", "grouped experts", "offloading", "NCCL")

# The median errors on the held-out rows of `benchmarks/timings`.
TIME_ERROR_OF_MODELS, TIME_ERROR_OF_LAYERS = 0.070, 0.027
TIME_ERROR_OF_SERVER_KERNELS = 0.11
