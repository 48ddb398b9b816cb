"""Reads a model's files, and tells whether they have changed. It knows no architecture."""
