"""Serves the engine over HTTP, in the protocols that clients speak. It touches no tensor."""
