"""The protocols. Each is a thin adapter between its own JSON and the served models."""
