"""Who runs in a step, and where their keys and values live. Integers only."""
