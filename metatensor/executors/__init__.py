"""Computing real values for a recorded program."""
