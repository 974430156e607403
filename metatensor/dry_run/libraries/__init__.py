"""What the script's libraries see: the card, pretrained weights, checkpoints, compilers and ranks."""
