"""Responses and conversations that the server holds for its clients."""
