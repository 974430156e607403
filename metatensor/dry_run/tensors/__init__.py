"""The script's tensors: which are real, the values of the fake ones, and the memory that they take."""
