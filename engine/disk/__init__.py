"""The prefix cache's second tier: KV blocks in files."""
