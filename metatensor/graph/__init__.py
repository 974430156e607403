"""A trace as data: the graph, its text and its file format."""
