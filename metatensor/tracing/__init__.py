"""Making a graph: dispatch, one run of a function, undoing what it changed, and blame for its errors."""
