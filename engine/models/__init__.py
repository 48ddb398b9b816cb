"""Networks, written against a few operations that each back end implements."""
