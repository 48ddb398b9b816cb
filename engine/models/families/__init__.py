"""Model families, each a short description over the one decoder."""
