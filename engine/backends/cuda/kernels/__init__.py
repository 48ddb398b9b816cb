"""Triton kernels, each beside the function that launches it.

A table of rows may be a slice of a wider one, so each has a row stride. Its columns are contiguous.
What is fixed for a model is a compile-time constant, written in capitals.
"""
