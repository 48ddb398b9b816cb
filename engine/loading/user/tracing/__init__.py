"""Turns a user's unchanged `nn.Module` into a graph that can run on the rows of many sequences."""
