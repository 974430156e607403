"""What is known of tensors' contents during a trace: their bounds, and the values that can be computed."""
