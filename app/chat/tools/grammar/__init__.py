"""Writes the grammar that holds a reply to its tools and its schema."""
