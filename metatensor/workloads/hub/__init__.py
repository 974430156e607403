"""`hf:` targets: models of transformers and diffusers, built from their configs."""
