"""What a dry run notices: the models, the steps, leaks, running out of memory, and whose fault an error is."""
