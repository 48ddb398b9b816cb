"""From a model's name to its files: on the hub, in Ollama's store, or on disk."""
