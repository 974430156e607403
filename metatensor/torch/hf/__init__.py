"""What transformers needs beyond PyTorch: caches, experts, flash attention and checkpoint recipes."""
