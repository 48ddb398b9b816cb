"""Speculative decoding: proposers guess the next tokens, and a step verifies them."""
