"""The KV cache: its blocks, the prefix index over them, and their copies on disk."""
