"""The implementations of the operations: plain torch, and the tuned CPU path."""
