"""The server process: start-up, logs and shutdown."""
