"""`rushlight bench`: races OpenAI-compatible servers on the same requests."""
