"""MetaTensor: the front end that needs no framework."""
