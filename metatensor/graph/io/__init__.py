"""A graph as bytes: the file format, pickles for the cache, and writing outputs safely."""
