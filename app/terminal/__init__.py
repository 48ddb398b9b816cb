"""`rushlight chat`: a chat in the terminal."""
