"""The folders that transformers and sentence-transformers save."""
