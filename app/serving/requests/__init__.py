"""What a request holds while it runs: its generation, its statistics and its memory."""
