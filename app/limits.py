"""Bounds on a request, each well above what clients really send."""

BODY_BYTES = 16 << 20
NESTING = 64
VALUES = 500_000  # counted roughly, by the commas and brackets in the body
MESSAGES = 10_000
CHOICES = 128
BATCH_CHOICES = 1024  # over all the prompts of one completion
STOPS = 64
STOP_LENGTH = 1000
NGRAM_SIZE = 100
TOOLS = 512
SCHEMA_BYTES = 512 << 10  # the tools and the response format together
