"""From logits to the next token, and to the end of a reply."""
