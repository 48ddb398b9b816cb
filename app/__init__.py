"""Speaks OpenAI over HTTP. It touches no tensor."""
