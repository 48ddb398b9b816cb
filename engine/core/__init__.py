"""The engine's thread: admission, scheduling and the step loop."""
