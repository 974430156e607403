"""What Python sees of the modelled GPU: `torch.cuda`'s answers, streams, and the choice of attention's kernel."""
