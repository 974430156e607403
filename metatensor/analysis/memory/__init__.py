"""What a program costs: lifetimes, peaks, the largest size that fits, FLOPs and time."""
