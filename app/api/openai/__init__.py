"""What OpenAI's protocols have in common."""
