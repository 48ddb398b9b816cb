"""Each format of checkpoint, opened as a `Checkpoint`."""
