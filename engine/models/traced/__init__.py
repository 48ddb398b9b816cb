"""A user's own class, as a graph of operations on rows."""
