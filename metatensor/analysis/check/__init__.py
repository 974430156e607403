"""For which sizes a model works: from paths to a verdict, with its constraints, examples and warnings."""
